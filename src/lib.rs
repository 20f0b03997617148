//! Pub/sub for the web, as an nginx module.
