//! The names that the HTTP port answers to when it has no tokens.
//!
//! This prevents DNS rebinding: a web site can point its own name at this server, and then read the port through a
//! visitor's browser. Such a request carries the site's name. So the port answers only to names that no site can own,
//! and to those that it was given.

use std::{net::IpAddr, sync::Arc};

use http::{HeaderMap, header};
use tonic::Status;

use super::{Config, Http, config::host_of, tls::Tls, watched::Watched};
use crate::wire;

/// Domains in which nobody can register a name on the Internet. The last two are Kubernetes's.
const PRIVATE_DOMAINS: [&str; 4] = [".localhost", ".internal", ".svc", ".cluster.local"];

pub(super) struct Hosts {
    /// In lower case.
    given: Vec<String>,
    tls: Option<Arc<Watched<Tls>>>,
}

impl Hosts {
    pub fn new(config: &Config, tls: Option<Arc<Watched<Tls>>>) -> Self {
        let http = if let Http::At(address) = &config.http { Some(address) } else { None };
        let own = config.cluster.iter().chain([&config.listen]).chain(http);
        let given = own.chain(&config.http_hosts).filter_map(|it| host_of(it.as_bytes()));
        Self { given: given.collect(), tls }
    }

    pub fn check(&self, headers: &HeaderMap) -> wire::Result<()> {
        // Every browser sends a `Host` header, so a request without one is not from a web page.
        let Some(host) = headers.get(header::HOST) else { return Ok(()) };
        if host_of(host.as_bytes()).is_some_and(|host| self.knows(&host)) {
            return Ok(());
        }
        Err(Status::permission_denied(
            "a server without tokens does not answer to this name: use `localhost` or an IP \
             address, or add the name to the server's --http-hosts",
        )
        .into())
    }

    fn knows(&self, host: &str) -> bool {
        !host.contains('.')
            || host.parse::<IpAddr>().is_ok()
            || PRIVATE_DOMAINS.iter().any(|domain| host.ends_with(domain))
            || self.given.iter().any(|given| given == host)
            || self.tls.as_ref().is_some_and(|tls| tls.get().is_valid_for(host))
    }
}
