//! Parses a webhook's URL. No error quotes the URL, because it can hold credentials.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderValue, Uri};
use keylane_core::limits::WEBHOOK_URL_BYTES;
use percent_encoding::{CONTROLS, percent_decode_str, utf8_percent_encode};

/// The longest name in the DNS.
const NAME_BYTES: usize = 253;

pub struct Endpoint {
    pub origin: Origin,
    /// The path and the query.
    pub target: Uri,
    pub host_header: HeaderValue,
    /// Made from the URL's user and password.
    pub authorization: Option<HeaderValue>,
}

/// The parts of a URL that say where to connect. They are safe to show.
#[derive(Clone, PartialEq)]
pub struct Origin {
    pub is_https: bool,
    pub host: Host,
    pub port: u16,
}

#[derive(Clone, PartialEq)]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

impl Endpoint {
    pub fn parse(url: &str) -> Result<Self> {
        ensure!(url.len() <= WEBHOOK_URL_BYTES, "it is over {WEBHOOK_URL_BYTES} bytes");
        let has_blank = url.contains(|c: char| c.is_control() || c == ' ');
        ensure!(!has_blank, "it has a space or a control character");
        // This encodes the characters that are not ASCII.
        let url: Uri = utf8_percent_encode(url, CONTROLS).to_string().parse()?;
        let (is_https, authority) = match (url.scheme_str(), url.authority()) {
            (Some("http"), Some(authority)) => (false, authority.as_str()),
            (Some("https"), Some(authority)) => (true, authority.as_str()),
            _ => bail!("it must start with http:// or https://"),
        };
        let (credentials, host_and_port) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (host, port) = match host_and_port.rsplit_once(':').filter(|it| !it.1.contains(']')) {
            Some((host, port)) => {
                let port = port.parse().ok().filter(|&port| port != 0);
                (host, port.context("its port must be from 1 to 65535")?)
            }
            None => (host_and_port, default_port(is_https)),
        };
        let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
        Ok(Self {
            origin: Origin { is_https, host: Host::parse(host)?, port },
            target: format!("{}{query}", url.path()).parse()?,
            host_header: host_and_port.parse()?,
            authorization: (!credentials.is_empty()).then(|| basic_authorization(credentials)),
        })
    }

    /// The origin and the path. URLs that differ only in other parts are one endpoint.
    pub fn name(&self) -> String {
        format!("{}{}", self.origin, self.target.path())
    }
}

impl Host {
    fn parse(host: &str) -> Result<Self> {
        if let Some(inner) = host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
            let address: Ipv6Addr = inner.parse()?;
            return Ok(Self::Address(address.into()));
        }
        if let Ok(address) = host.parse() {
            return Ok(Self::Address(IpAddr::V4(address)));
        }
        let name = host.strip_suffix('.').unwrap_or(host);
        let is_label = |label: &str| {
            let is_valid = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            !label.is_empty() && label.bytes().all(is_valid)
        };
        ensure!(
            name.len() <= NAME_BYTES && name.split('.').all(is_label),
            "its host must be an IP address, or a name in ASCII"
        );
        // Resolvers disagree about forms such as 127.1, 0x7f000001 and 0177.0.0.1.
        let name = name.to_ascii_lowercase();
        let last = name.rsplit('.').next().unwrap_or_default();
        let is_number = match last.strip_prefix("0x") {
            Some(digits) => digits.bytes().all(|it| it.is_ascii_hexdigit()),
            None => last.bytes().all(|it| it.is_ascii_digit()),
        };
        ensure!(!is_number, "an IPv4 address must be four decimal numbers, without leading zeros");
        Ok(Self::Name(host.to_ascii_lowercase()))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
            Self::Address(address) => write!(f, "{address}"),
            Self::Name(name) => f.write_str(name),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.is_https { "https" } else { "http" }, self.host)?;
        if self.port != default_port(self.is_https) {
            write!(f, ":{}", self.port)?;
        }
        Ok(())
    }
}

fn default_port(is_https: bool) -> u16 {
    if is_https { 443 } else { 80 }
}

fn basic_authorization(credentials: &str) -> HeaderValue {
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let decoded: Vec<u8> = percent_decode_str(&format!("{user}:{password}")).collect();
    let value = format!("Basic {}", BASE64_STANDARD.encode(decoded));
    value.try_into().expect("base64 is valid in a header")
}

#[cfg(test)]
mod tests {
    use proptest::proptest;

    use super::*;

    #[test]
    fn a_url_is_split_into_its_origin_and_target() {
        for (url, origin, target) in [
            ("http://a.example", "http://a.example", "/"),
            ("HTTPS://A.example:443?x=1#part", "https://a.example", "/?x=1"),
            ("https://user:p@ss@a.example:8443/é", "https://a.example:8443", "/%C3%A9"),
            ("http://a.example:80@127.0.0.1/", "http://127.0.0.1", "/"),
            ("http://[::1]/a", "http://[::1]", "/a"),
            ("http://[::ffff:7f00:1]:81//a", "http://[::ffff:127.0.0.1]:81", "//a"),
        ] {
            let endpoint = Endpoint::parse(url).unwrap();
            assert_eq!(endpoint.origin.to_string(), origin);
            assert_eq!(endpoint.target.to_string(), target);
        }
    }

    #[test]
    fn unusual_notations_of_an_address_never_reach_the_resolver() {
        let hosts = "127.1 127.0.1 2130706433 0x7f000001 0X7F.0.0.0X1 0177.0.0.1 127.0.0.01 0 0x \
            127.0.0.1. 127.0.0.256 %31%32%37.0.0.1 ①②⑦.0.0.1 127。0。0。1 [fe80::1%25eth0] \
            [127.0.0.1] ::1 [::1]x";
        for host in hosts.split_whitespace() {
            assert!(Endpoint::parse(&format!("http://{host}/")).is_err(), "{host}");
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_being_quoted() {
        let long = format!("http://a.example/s3cret{}", "x".repeat(WEBHOOK_URL_BYTES));
        for url in [
            "",
            "s3cret",
            "file:///s3cret",
            "ftp://s3cret.example/",
            "http://user:s3cret@/",
            "http://user:s3cret/@a.example/",
            "http://a.example:65536/s3cret",
            "http://a.example:0/s3cret",
            "http://a.example\\@s3cret.example/",
            "http://a.example/s3cret\r\nx: y",
            "http://a.example/s3cret HTTP/1.1",
            &long,
        ] {
            let error = Endpoint::parse(url).err().expect(url);
            assert!(!format!("{error:#}").contains("s3cret"), "{error:#}");
        }
    }

    proptest! {
        #[test]
        fn a_parsed_origin_parses_to_itself(rest in r"[a1x0.:@/?#%\[\]é-]{0,12}") {
            if let Ok(Endpoint { origin, .. }) = Endpoint::parse(&format!("http://{rest}")) {
                assert!(Endpoint::parse(&origin.to_string()).unwrap().origin == origin);
            }
        }
    }
}
