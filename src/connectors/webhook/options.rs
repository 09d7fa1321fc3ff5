//! The flags of `keylane work` that are about webhooks.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use clap::{ArgGroup, builder::NonEmptyStringValueParser};
use ipnet::IpNet;
use keylane_core::limits::WEBHOOK_TIMEOUT;

#[derive(clap::Args)]
#[command(next_help_heading = "Webhooks")]
#[command(group = ArgGroup::new("webhook").args(["url", "url_header"]).conflicts_with("command"))]
pub struct Options {
    /// POST each event's payload to this URL. A 2xx status acks the event, and anything else has it
    /// tried again
    // It is parsed later, because clap's errors would quote the credentials in it.
    #[arg(long)]
    pub(super) url: Option<String>,
    /// POST each event to the URL in this header of the event. Only public addresses are allowed
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub(super) url_header: Option<String>,
    /// Let --url-header reach this network too, such as 10.1.0.0/16. It can be repeated
    #[arg(long, value_name = "CIDR", value_parser = parse_network, value_delimiter = ',')]
    #[arg(requires = "webhook", conflicts_with = "url")]
    pub(super) allow_network: Vec<IpNet>,
    /// Sign requests as Standard Webhooks specifies. Each line has a secret (whsec_...), and may
    /// then name the tenant that it is for. Changes to the file are picked up
    #[arg(long, value_name = "FILE", requires = "webhook")]
    pub(super) secret_file: Option<PathBuf>,
    /// Trust the certificate authorities in this PEM file for https URLs [default: the system's]
    #[arg(long, value_name = "FILE", requires = "webhook")]
    pub(super) url_ca: Option<PathBuf>,
    /// Connect through this HTTP proxy, such as `http://proxy:3128`. HTTPS_PROXY is never used
    #[arg(long, value_name = "URL", requires = "webhook")]
    pub(super) url_proxy: Option<String>,
    /// How long a request may take, from looking up the name to the response's headers
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = parse_timeout)]
    #[arg(requires = "webhook")]
    pub(super) timeout: Duration,
    /// Add the start of a failed response's body to the reason, which the server keeps in its
    /// history and shows on its web page
    #[arg(long, requires = "webhook")]
    pub(super) response_in_reason: bool,
}

impl Options {
    /// The default for `--concurrency`. `None` if the worker does not send webhooks.
    pub fn default_concurrency(&self) -> Option<u32> {
        match (&self.url, &self.url_header) {
            (None, None) => None,
            // As many as one web server can be expected to take.
            (Some(_), _) => Some(64),
            // Enough that a few receivers that hang leave most of it to the others.
            (None, Some(_)) => Some(256),
        }
    }
}

fn parse_network(text: &str) -> Result<IpNet, &'static str> {
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    network.map_err(|_| "write an address or a network, such as 10.1.0.0/16 or fd00::/8")
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    let timeout = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if timeout.is_zero() || timeout > WEBHOOK_TIMEOUT {
        let limit = humantime::format_duration(WEBHOOK_TIMEOUT);
        return Err(format!("it must be more than 0, and at most {limit}"));
    }
    Ok(timeout)
}
