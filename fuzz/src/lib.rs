//! What the fuzz targets share with the protocol's tests.

#[path = "../../crates/protocol/tests/protocol/peer.rs"]
pub mod peer;
