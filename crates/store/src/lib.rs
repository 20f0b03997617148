//! Channels as logs in shared memory.
