//! A real network: each node has a network namespace, and a bridge joins them. Cutting a link drops its packets.

use std::process::Command;

use crate::support::Process;

pub struct Namespaces {
    /// The name of the bridge's namespace, and the prefix of the other names.
    name: String,
    subnet: String,
    count: usize,
}

/// Runs `ip`, and returns whether it succeeded.
fn ip(command: &str) -> bool {
    Command::new("ip").args(command.split(' ')).output().is_ok_and(|output| output.status.success())
}

fn must(command: &str) {
    assert!(ip(command), "`ip {command}` failed: this needs root, and iproute2");
}

impl Namespaces {
    pub fn create(count: usize) -> (Self, Vec<Process>) {
        let pid = std::process::id();
        // These addresses are set aside for tests of networks (RFC 2544).
        let this =
            Self { name: format!("kl{pid}"), subnet: format!("198.18.{}", pid % 256), count };
        let Self { name, subnet, .. } = &this;
        // The bridge has a namespace too: in the host's, Docker's rules would drop what crosses it.
        must(&format!("netns add {name}"));
        must(&format!("-n {name} link add hub up type bridge"));
        must(&format!("link add {name} up type veth peer name host netns {name}"));
        must(&format!("-n {name} link set host up master hub"));
        must(&format!("address add {subnet}.254/24 dev {name}"));
        let nodes = (0..count).map(|node| {
            let (space, host) = (format!("{name}n{node}"), this.host(node));
            must(&format!("netns add {space}"));
            must(&format!(
                "-n {name} link add n{node} up master hub type veth peer name eth0 netns {space}"
            ));
            must(&format!("-n {space} address add {host}/24 dev eth0"));
            must(&format!("-n {space} link set eth0 up"));
            must(&format!("-n {space} link set lo up"));
            let mut process = Process::at(format!("{host}:7420"));
            process.launcher = ["ip", "netns", "exec", &space].map(String::from).into();
            process
        });
        let nodes = nodes.collect();
        (this, nodes)
    }

    fn host(&self, node: usize) -> String {
        format!("{}.{}", self.subnet, node + 1)
    }

    /// Frames go to a hardware address that nobody has, so they vanish without an error.
    pub fn cut(&self, from: usize, to: usize, cut: bool) {
        let (neighbour, host) = (format!("-n {}n{from} neighbour", self.name), self.host(to));
        if cut {
            must(&format!("{neighbour} replace {host} lladdr 02:00:00:00:00:01 dev eth0"));
        } else {
            ip(&format!("{neighbour} delete {host} dev eth0"));
        }
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        for node in 0..self.count {
            ip(&format!("netns delete {}n{node}", self.name));
        }
        ip(&format!("link delete {}", self.name));
        ip(&format!("netns delete {}", self.name));
    }
}
