//! `keylane token`: adds tokens to a server's tokens file. It does not connect to a server.

use std::path::PathBuf;

use anyhow::Result;
use keylane::server::{Grant, create_sqs_credentials, create_token};

use super::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a token to a tokens file, and print it. The file keeps only its hash
    ///
    /// A pattern is a queue's name, or a prefix followed by *. To revoke a token, delete its entry.
    /// A running server follows the file.
    Create(Create),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("rights").required(true).multiple(true))]
pub struct Create {
    /// Who holds it. The history shows this name
    name: String,
    /// The file that `keylane serve --tokens` is given. It is created if it is missing
    #[arg(long, value_name = "FILE")]
    tokens: PathBuf,
    /// Print AWS credentials for the SQS API, as two lines of the form NAME=VALUE
    #[arg(long)]
    sqs: bool,
    /// The queues that it may push to
    #[arg(long, group = "rights", value_name = "PATTERN", value_delimiter = ',')]
    push: Vec<String>,
    /// The queues whose events it may handle
    #[arg(long, group = "rights", value_name = "PATTERN", value_delimiter = ',')]
    work: Vec<String>,
    /// The queues that it may inspect, payloads included
    #[arg(long, group = "rights", value_name = "PATTERN", value_delimiter = ',')]
    read: Vec<String>,
    /// The queues to which it may do anything
    #[arg(long, group = "rights", value_name = "PATTERN", value_delimiter = ',')]
    admin: Vec<String>,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let Self::Create(Create { name, tokens: path, sqs, push, work, read, admin }) = self;
        let grant = Grant { name, push, work, read, admin, ..Grant::default() };
        if sqs {
            let credentials = create_sqs_credentials(&path, grant)?;
            output::make_private();
            output::line(format_args!("AWS_ACCESS_KEY_ID={}", credentials.access_key_id))?;
            let secret = credentials.secret_access_key;
            return output::line(format_args!("AWS_SECRET_ACCESS_KEY={secret}"));
        }
        let token = create_token(&path, grant)?;
        output::make_private();
        output::line(token)
    }
}
