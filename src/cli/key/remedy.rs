//! A command that `key show` suggests.

#[derive(serde::Serialize)]
pub struct Remedy {
    /// What the command does. It is printed after the word "To".
    pub purpose: &'static str,
    pub command: String,
}
