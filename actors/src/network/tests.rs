use super::*;

fn own() -> [IpNet; 2] {
    ["9.9.9.1/32", "2a01:1::/64"].map(|net| net.parse().unwrap())
}

fn list(entries: &str) -> Network {
    Network::Allow(entries.split_whitespace().map(|entry| entry.parse().unwrap()).collect())
}

fn addresses(text: &str) -> Vec<IpAddr> {
    text.split_whitespace().map(|address| address.parse().unwrap()).collect()
}

fn judge(network: &Network, destination: &str, resolved: &str) -> Result<Vec<IpAddr>, Refusal> {
    network.admit(&Destination::parse(destination, None).unwrap())?.filter(&addresses(resolved), &own())
}

#[test]
fn every_form_of_an_address_has_its_class() {
    for (class, members) in [
        (Class::Public, "1.0.0.1 9.9.9.2 100.63.255.255 100.128.0.0 172.15.0.1 172.32.0.1 223.255.255.255"),
        (Class::Public, "2a01:2::1 2001:200::1 2001:4860::1"),
        (Class::Own, "9.9.9.1 2a01:1::5"),
        (Class::Loopback, "127.0.0.1 127.255.0.9 ::1"),
        (
            Class::Private,
            "10.0.0.1 172.16.0.1 172.31.255.255 192.168.0.1 100.64.0.1 198.19.0.1 fc00::1 fdff::1",
        ),
        (Class::Metadata, "169.254.0.1 100.100.100.200 168.63.129.16 fe80::1 febf::1 fd00:ec2::254"),
        (
            Class::Reserved,
            "0.0.0.0 0.1.2.3 192.0.0.1 192.0.2.1 198.51.100.1 203.0.113.1 224.0.0.1 255.255.255.255",
        ),
        (Class::Reserved, ":: ::10.0.0.1 64:ff9b:1::1 100::1 2001::1 2001:db8::1 3fff::1 fec0::1 ff02::1"),
    ] {
        for address in addresses(members) {
            let mut forms = vec![address];
            if let IpAddr::V4(v4) = address {
                let bits = v4.to_bits();
                let six_to_four = format!("2002:{:x}:{:x}::1", bits >> 16, bits & 0xffff);
                forms.extend(addresses(&format!("::ffff:{v4} 64:ff9b::{v4} {six_to_four}")));
            }
            for form in forms {
                assert_eq!(Class::of(form, &own()), class, "{form}");
            }
        }
    }
}

#[test]
fn public_keeps_only_the_public_addresses_of_a_name() {
    let public = Network::default();
    assert_eq!(judge(&public, "a.test:443", "10.0.0.1 1.0.0.1 9.9.9.1 ::1"), Ok(addresses("1.0.0.1")));
    assert_eq!(judge(&public, "a.test:443", "10.0.0.1"), Err(Refusal::LeadsTo("a private address")));
    assert!(judge(&public, "localhost:80", "127.0.0.1 ::1").is_err());
    assert_eq!(judge(&Network::None, "a.test:443", "1.0.0.1"), Err(Refusal::Offline));
}

#[test]
fn a_list_allows_only_what_it_names() {
    let network = list("A.test. *.b.test c.test:443 10.0.0.5:80 fc00::5 127.0.0.1:8080");
    for (destination, resolved) in [
        ("a.TEST.:1", "1.0.0.1"),
        ("a.test:1", "10.0.0.1"),
        ("x.y.b.test:1", "1.0.0.1"),
        ("x.b.test:80", "10.0.0.5"),
        ("c.test:443", "1.0.0.1"),
        ("[::ffff:10.0.0.5]:80", "10.0.0.5"),
        ("[fc00::5]:1", "fc00::5"),
        ("[::1]:8080", "127.0.0.1 ::1"),
    ] {
        assert_eq!(judge(&network, destination, resolved), Ok(addresses(resolved)), "{destination}");
    }
    for unlisted in ["x.a.test:1", "b.test:1", "xb.test:1", "c.test:80", "10.0.0.5:81", "localhost:8081"] {
        assert_eq!(judge(&network, unlisted, "1.0.0.1"), Err(Refusal::Unlisted), "{unlisted}");
    }
    for (destination, resolved) in
        [("x.b.test:81", "10.0.0.5"), ("x.b.test:8080", "127.0.0.1"), ("a.test:80", "169.254.0.1")]
    {
        assert!(matches!(judge(&network, destination, resolved), Err(Refusal::LeadsTo(_))), "{destination}");
    }
    assert_eq!(network.forwarded_ports(), [8080]);
}

#[test]
fn a_malformed_entry_or_an_address_in_disguise_is_rejected() {
    for text in [
        "",
        "*",
        "*.",
        "a.*.b",
        "a..b",
        "a b",
        "a:0",
        "a:65536",
        "a:",
        "http://a",
        "a/b",
        "u@a",
        "10.0.0.0/8",
        "127.1",
        "2130706433",
        "0x7f000001",
        "010.0.0.1",
        "[a]",
        "[fe80::1%1]",
        "*.10.0.0.1",
        "localhost",
        "none",
        "é.test",
    ] {
        assert!(text.parse::<Entry>().is_err(), "{text}");
    }
}

#[test]
fn a_setting_reads_back_as_it_was_stored() {
    let network = list("public public. *.a.test:1 b.test fc00::1 [fc00::1]:2 10.0.0.1 localhost:3");
    assert_eq!(serde_json::from_value::<Network>(serde_json::to_value(&network).unwrap()).unwrap(), network);
}
