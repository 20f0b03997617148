pub mod crash {
    pub fn step() {}
}
