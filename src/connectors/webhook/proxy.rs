//! Opens tunnels through the HTTP proxy of `--url-proxy`.

use anyhow::{Result, anyhow, ensure};
use http::Uri;
use hyper_util::client::legacy::connect::{HttpConnector, proxy::Tunnel};
use tokio::net::TcpStream;
use tower::ServiceExt;

use super::endpoint::{Endpoint, Host, Origin};

pub struct Proxy {
    origin: Origin,
    tunnel: Tunnel<HttpConnector>,
}

impl Proxy {
    pub fn parse(url: &str) -> Result<Self> {
        let Endpoint { origin, authorization, .. } = Endpoint::parse(url)?;
        ensure!(!origin.is_https, "it must start with http://, also for receivers that use https");
        let mut tunnel = Tunnel::new(origin.to_string().parse()?, HttpConnector::new());
        if let Some(authorization) = authorization {
            tunnel = tunnel.with_auth(authorization);
        }
        Ok(Self { origin, tunnel })
    }

    pub async fn connect(&self, host: &Host, port: u16) -> Result<TcpStream> {
        let target: Uri = format!("http://{host}:{port}").parse()?;
        let stream = self.tunnel.clone().oneshot(target).await;
        let context = || format!("cannot connect through {}", self.origin);
        Ok(stream.map_err(|error| anyhow!(error).context(context()))?.into_inner())
    }
}
