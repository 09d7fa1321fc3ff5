//! Decides which IP addresses a webhook may be sent to. It does no I/O.
//!
//! The tables follow IANA's registries of special-purpose addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Result, bail};
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use keylane_core::limits::WEBHOOK_ADDRESSES;

const SPECIAL_V4: [Ipv4Net; 16] = [
    v4([0, 0, 0, 0], 8),        // this network
    v4([10, 0, 0, 0], 8),       // private
    v4([100, 64, 0, 0], 10),    // carrier-grade NAT
    v4([127, 0, 0, 0], 8),      // loopback
    v4([168, 63, 129, 16], 32), // not special to IANA, but Azure's agent on every host
    v4([169, 254, 0, 0], 16),   // link-local, with the clouds' metadata services
    v4([172, 16, 0, 0], 12),    // private
    v4([192, 0, 0, 0], 24),     // protocol assignments
    v4([192, 0, 2, 0], 24),     // documentation
    v4([192, 88, 99, 0], 24),   // 6to4 relays
    v4([192, 168, 0, 0], 16),   // private
    v4([198, 18, 0, 0], 15),    // benchmarking
    v4([198, 51, 100, 0], 24),  // documentation
    v4([203, 0, 113, 0], 24),   // documentation
    v4([224, 0, 0, 0], 4),      // multicast
    v4([240, 0, 0, 0], 4),      // reserved, and broadcast
];
const GLOBAL_UNICAST_V6: Ipv6Net = v6([0x2000, 0], 3);
/// The parts of [`GLOBAL_UNICAST_V6`] that are not public.
const SPECIAL_V6: [Ipv6Net; 4] = [
    v6([0x2001, 0], 23),     // protocol assignments, with Teredo
    v6([0x2001, 0xdb8], 32), // documentation
    v6([0x2002, 0], 16),     // 6to4
    v6([0x3fff, 0], 20),     // documentation
];
/// A network with only IPv6 reaches an IPv4 address by adding this prefix to it.
const NAT64: Ipv6Net = v6([0x64, 0xff9b], 96);

const fn v4(octets: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), prefix)
}

const fn v6([first, second]: [u16; 2], prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0), prefix)
}

pub enum AddressPolicy {
    /// For a URL that the operator chose.
    Any,
    /// Public addresses, and these networks.
    PublicAnd(Vec<IpNet>),
}

impl AddressPolicy {
    /// Picks the addresses of a host that may be tried, in their order. Fails if there are none.
    pub fn select(&self, addresses: &[IpAddr]) -> Result<Vec<IpAddr>> {
        let mut selected: Vec<IpAddr> = Vec::new();
        for address in addresses.iter().map(IpAddr::to_canonical) {
            let of_family = selected.iter().filter(|it| it.is_ipv4() == address.is_ipv4()).count();
            if of_family < WEBHOOK_ADDRESSES && self.allows(address) {
                selected.push(address);
            }
        }
        match (selected.is_empty(), addresses.first()) {
            (false, _) => Ok(selected),
            (true, None) => bail!("the host has no address"),
            (true, Some(address)) => bail!(
                "{} is not a public address: if it should get webhooks, use --allow-network",
                address.to_canonical()
            ),
        }
    }

    fn allows(&self, address: IpAddr) -> bool {
        match self {
            Self::Any => true,
            Self::PublicAnd(networks) => {
                is_public(address) || networks.iter().any(|it| it.contains(&address))
            }
        }
    }
}

fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => !SPECIAL_V4.iter().any(|it| it.contains(&address)),
        IpAddr::V6(address) if NAT64.contains(&address) => {
            is_public(Ipv4Addr::from_bits(address.to_bits() as u32).into())
        }
        IpAddr::V6(address) => {
            GLOBAL_UNICAST_V6.contains(&address)
                && !SPECIAL_V6.iter().any(|it| it.contains(&address))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PUBLIC: AddressPolicy = AddressPolicy::PublicAnd(Vec::new());

    fn parse(addresses: &str) -> Vec<IpAddr> {
        addresses.split_whitespace().map(|it| it.parse().unwrap()).collect()
    }

    #[test]
    fn special_addresses_are_refused_in_every_form() {
        let ipv4 = "0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 \
            127.0.0.1 127.255.255.255 168.63.129.16 169.254.169.254 172.16.0.0 172.31.255.255 \
            192.0.0.192 192.0.2.1 192.88.99.1 192.168.255.255 198.18.0.0 198.19.255.255 \
            198.51.100.1 203.0.113.1 224.0.0.1 239.255.255.255 240.0.0.1 255.255.255.255";
        let mut refused = parse(
            ":: ::1 100::1 2001::1 2001:1ff::1 2001:db8::1 3fff:fff::1 5f00::1 fc00::1 \
             fd00:ec2::254 fe80::1 fec0::1 ff02::1",
        );
        for text in ipv4.split_whitespace() {
            // Plain, mapped, compatible, translated, and the two prefixes of NAT64.
            for prefix in ["", "::ffff:", "::", "::ffff:0:", "64:ff9b::", "64:ff9b:1::"] {
                refused.push(format!("{prefix}{text}").parse().unwrap());
            }
            let bits = u128::from(text.parse::<Ipv4Addr>().unwrap().to_bits());
            refused.push(Ipv6Addr::from_bits(0x2002 << 112 | bits << 80 | 1).into());
        }
        for address in refused {
            assert!(PUBLIC.select(&[address]).is_err(), "{address}");
            assert!(AddressPolicy::Any.select(&[address]).is_ok(), "{address}");
        }
    }

    #[test]
    fn the_neighbors_of_special_networks_are_public() {
        let public = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 \
            128.0.0.0 169.253.255.255 169.255.0.0 172.15.255.255 172.32.0.0 192.167.255.255 \
            192.169.0.0 198.17.255.255 198.20.0.0 223.255.255.255 2001:200::1 2001:db9::1 2003::1 \
            ::ffff:11.0.0.0 64:ff9b::11.0.0.0";
        for address in parse(public) {
            assert!(PUBLIC.select(&[address]).is_ok(), "{address}");
        }
    }

    #[test]
    fn only_the_allowed_addresses_of_a_name_are_tried() {
        let mixed = parse("127.0.0.1 11.0.0.1 ::ffff:10.0.0.1 2003::1 fe80::1");
        assert_eq!(PUBLIC.select(&mixed).unwrap(), parse("11.0.0.1 2003::1"));
        let many = parse("2003::1 2003::2 2003::3 2003::4 2003::5 11.0.0.1");
        assert_eq!(
            PUBLIC.select(&many).unwrap(),
            parse("2003::1 2003::2 2003::3 2003::4 11.0.0.1")
        );
    }

    #[test]
    fn an_allowed_network_opens_nothing_else() {
        let networks = ["10.1.0.0/16", "::/0"].map(|it| it.parse().unwrap());
        let policy = AddressPolicy::PublicAnd(networks.into());
        let addresses = parse("10.2.0.1 10.1.0.1 ::ffff:10.1.0.2 ::ffff:127.0.0.1 11.0.0.1");
        assert_eq!(policy.select(&addresses).unwrap(), parse("10.1.0.1 10.1.0.2 11.0.0.1"));
    }
}
