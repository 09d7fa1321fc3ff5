//! Asks the user to confirm a destructive action.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;

use super::exit::Exit;
use crate::text;

#[derive(clap::Args, Clone, Copy)]
pub struct Confirm {
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
}

impl Confirm {
    /// Succeeds if the user agrees to `action`, which completes the sentence "This will ...".
    pub fn ask(self, action: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return Err(Exit::Unconfirmed.error(format!("this would {action}: add --yes to do so")));
        }
        write!(io::stderr(), "This will {}. Go on? [y/N] ", text::escape(action))?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Exit::Unconfirmed.error("not confirmed: nothing was changed")),
        }
    }
}
