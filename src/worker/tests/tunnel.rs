use berth_actors::model::Code;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::*;

#[tokio::test]
async fn a_tunnel_carries_bytes_both_ways_and_a_closed_port_is_explained() {
    let rig = Rig::new().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    for host in [None, Some("127.0.0.1".into())] {
        let mut client = rig.link.connect_tunnel(&Upstream { host, port }).await.unwrap();
        let (mut server, _) = soon(listener.accept()).await.unwrap();
        client.write_all(b"\xffping").await.unwrap();
        client.shutdown().await.unwrap();
        let mut heard = Vec::new();
        soon(server.read_to_end(&mut heard)).await.unwrap();
        server.write_all(b" pong").await.unwrap();
        drop(server);
        soon(client.read_to_end(&mut heard)).await.unwrap();
        assert_eq!(heard, b"\xffping pong");
    }

    // Bound, so that it stays this test's, and never listening.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let upstream = Upstream { host: Some("127.0.0.1".into()), port: closed.local_addr().unwrap().port() };
    let refusal = rig.link.connect_tunnel(&upstream).await.err().unwrap();
    assert_eq!(
        refusal,
        Code::UpstreamUnavailable.error(format!("nothing listens on port {}", upstream.port))
    );
}
