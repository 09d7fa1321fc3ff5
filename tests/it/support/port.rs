//! A port that stays a test's own while its server is down.

use tokio::net::TcpSocket;
use tonic::transport::{Channel, Endpoint};

pub struct Port {
    pub address: String,
    /// Bound but not listening. Linux lets a server listen beside it, refuses connections while
    /// none does, and gives the port to nobody who asks for a free one.
    _claim: Option<TcpSocket>,
}

impl Port {
    pub fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = socket.local_addr().unwrap().to_string();
        Self { address, _claim: cfg!(target_os = "linux").then_some(socket) }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub async fn channel(&self) -> Channel {
        Endpoint::from_shared(self.url()).unwrap().connect().await.unwrap()
    }
}
