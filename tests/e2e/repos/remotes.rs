//! Real git servers on loopback, with secrets made for the one test.

use std::{fs, net::TcpListener, os::fd::OwnedFd, path::PathBuf, thread};

use crate::support::{
    Berth, Process,
    source::{command, configure, sh},
    unique,
};

pub struct Https {
    pub host: String,
    pub password: String,
    _server: Process,
}

impl Https {
    /// Serves every source. The daemon's user trusts the certificate, but has no password yet.
    pub fn start(berth: &Berth) -> Self {
        let (keys, password) = (berth.dir("tls"), unique("password"));
        sh(
            berth,
            &keys,
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test \
             -addext subjectAltName=IP:127.0.0.1 -keyout key -out certificate",
        );
        configure(berth, "http.sslCAInfo", keys.join("certificate").to_str().unwrap());
        let mut python = command(berth, &keys, "python3");
        python.args(["-c", include_str!("https.py")]).arg(berth.dir("sources"));
        let server = Process::spawn(python.args(["certificate", "key", &format!("tester:{password}")]));
        server.await_stdout("\n");
        Self { host: format!("127.0.0.1:{}", server.stdout().trim()), password, _server: server }
    }

    pub fn log_in(&self, berth: &Berth) {
        let line = format!("https://tester:{}@{}\n", self.password, self.host);
        fs::write(berth.dir("user").join(".git-credentials"), line).unwrap();
        configure(berth, "credential.helper", "store");
    }
}

pub struct Ssh {
    pub user: String,
    pub port: u16,
    pub keys: PathBuf,
}

impl Ssh {
    /// Each connection gets an sshd of its own, as under inetd, which ends with it. The daemon's user knows
    /// the server as `forge`.
    pub fn start(berth: &Berth) -> Self {
        let (keys, listener) = (berth.dir("ssh"), TcpListener::bind("127.0.0.1:0").unwrap());
        let (port, at) = (listener.local_addr().unwrap().port(), keys.display());
        let user = sh(
            berth,
            &keys,
            "for key in host client; do ssh-keygen -q -t ed25519 -N '' -f $key; done
             echo \"forge $(cat host.pub)\" >known_hosts; id -un",
        );
        if rustix::process::geteuid().is_root() {
            // Its service would make this. Only root's sshd needs it.
            fs::create_dir_all("/run/sshd").unwrap();
        }
        let server = format!(
            "HostKey {at}/host\nAuthorizedKeysFile {at}/client.pub\nAuthenticationMethods publickey\n\
             StrictModes no\nPermitUserRC no\nDisableForwarding yes\nLogLevel QUIET\nSetEnv HOME={at}\n\
             KexAlgorithms curve25519-sha256\n"
        );
        let client = format!(
            "HostName 127.0.0.1\nHostKeyAlias forge\nIdentityFile {at}/client\nIdentitiesOnly yes\n\
             IdentityAgent none\nUserKnownHostsFile {at}/known_hosts\nGlobalKnownHostsFile /dev/null\n\
             Host forge\nPort {port}\n"
        );
        fs::write(keys.join("sshd_config"), server).unwrap();
        fs::write(keys.join("config"), client).unwrap();
        // ssh finds its config through the passwd file, not through HOME.
        configure(berth, "core.sshCommand", &format!("ssh -F {at}/config"));

        let mut sshd = command(berth, &keys, "/usr/sbin/sshd");
        sshd.args(["-i", "-e", "-f"]).arg(keys.join("sshd_config"));
        thread::spawn(move || {
            for stream in listener.incoming() {
                let stream = OwnedFd::from(stream.unwrap());
                let ran = sshd.stdin(stream.try_clone().unwrap()).stdout(stream).status();
                // The command would otherwise keep the connection open.
                sshd.stdin(std::process::Stdio::null()).stdout(std::process::Stdio::null());
                ran.expect("this test needs sshd: install the package openssh-server");
            }
        });
        Self { user, port, keys }
    }
}
