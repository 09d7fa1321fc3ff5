//! Keeps web pages away from a server that has no tokens. A page in a visitor's browser has two ways to reach it:
//!
//! - A site can point its own name at this server (DNS rebinding). Such a request carries the site's name. So both
//!   ports answer only to names that no site can own, and to those that they were given.
//! - A page can send a form or a request to any address, although it cannot read the answer. The browser then says
//!   where the request came from, and the APIs refuse it.

use std::{net::IpAddr, sync::Arc};

use http::{HeaderMap, HeaderValue, Uri, header, request::Parts};

use super::{Config, Http, config::host_of, tls::Tls, watched::Watched};
use crate::{proto::ErrorCode, wire};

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

    pub fn check(&self, uri: &Uri, headers: &HeaderMap) -> wire::Result<()> {
        // Every browser names the host, so a request that does not is not from a web page.
        let Some(host) = authority(uri, headers) else { return Ok(()) };
        if host_of(host).is_some_and(|host| self.knows(&host)) {
            return Ok(());
        }
        Err(forbidden(
            "a server without tokens does not answer to this name: use `localhost` or an IP \
             address, or add the name to the server's --http-hosts",
        ))
    }

    fn knows(&self, host: &str) -> bool {
        !host.contains('.')
            || host.parse::<IpAddr>().is_ok()
            || PRIVATE_DOMAINS.iter().any(|domain| host.ends_with(domain))
            || self.given.iter().any(|given| given == host)
            || self.tls.as_ref().is_some_and(|tls| tls.get().is_valid_for(host))
    }
}

/// The `HOST[:PORT]` that a request was sent to. HTTP/2 has it in the URI, and HTTP/1.1 in a header.
pub fn authority<'a>(uri: &'a Uri, headers: &'a HeaderMap) -> Option<&'a [u8]> {
    let in_uri = uri.authority().map(|authority| authority.as_str().as_bytes());
    in_uri.or_else(|| headers.get(header::HOST).map(HeaderValue::as_bytes))
}

/// Refuses a request that a browser made for a page at another address.
pub fn check_origin(head: &Parts) -> wire::Result<()> {
    let is_own = |page: &HeaderValue| {
        let page = Uri::try_from(page.as_bytes()).ok();
        let page = page.as_ref().and_then(Uri::authority);
        let both = page.zip(authority(&head.uri, &head.headers));
        both.is_some_and(|(page, own)| page.as_str().as_bytes().eq_ignore_ascii_case(own))
    };
    let page = head.headers.get(header::ORIGIN).or_else(|| head.headers.get(header::REFERER));
    let site = head.headers.get("sec-fetch-site");
    if page.is_none_or(is_own) && site.is_none_or(|site| site == "same-origin" || site == "none") {
        return Ok(());
    }
    Err(from_web_page())
}

/// Refuses a browser's GET of anything that is a call. A page can cause one that does not say where it came from,
/// with an image or a link.
pub fn check_browser_get(head: &Parts) -> wire::Result<()> {
    let agent = head.headers.get(header::USER_AGENT);
    let browser = agent.is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/"));
    if browser && head.method.is_safe() { Err(from_web_page()) } else { Ok(()) }
}

fn from_web_page() -> wire::Error {
    forbidden(
        "a server without tokens takes no calls from web pages: call it from a program, without \
         Origin and Referer headers, or start it with --tokens",
    )
}

fn forbidden(message: &str) -> wire::Error {
    wire::Error::new(ErrorCode::Forbidden, message, None)
}
