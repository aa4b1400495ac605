//! Links `berth` statically, so that it can be mounted into any Linux image as the worker.
//!
//! `+crt-static` would be simpler, but `cargo install --git` ignores `.cargo/config.toml` and
//! `RUSTFLAGS` overrides it. Instead, linker scripts named like the shared libraries that rustc
//! asks for come first in the search path, and point at the static archives.

use std::{env, fs, io, path::PathBuf};

const C_RUNTIME: &str = "GROUP(-l:libc.a -l:libgcc.a -l:libgcc_eh.a)";
const STAND_INS: [(&str, &str); 7] = [
    ("c", C_RUNTIME),
    ("gcc_s", C_RUNTIME),
    ("m", "INPUT(-l:libm.a)"),
    ("util", "INPUT(-l:libutil.a)"),
    ("rt", "INPUT(-l:librt.a)"),
    ("pthread", "INPUT(-l:libpthread.a)"),
    ("dl", "INPUT(-l:libdl.a)"),
];

fn main() -> io::Result<()> {
    println!("cargo:rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static")) {
        return Ok(());
    }
    let scripts = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for (library, script) in STAND_INS {
        fs::write(scripts.join(format!("lib{library}.so")), script)?;
    }
    println!("cargo:rustc-link-arg-bins=-L{}", scripts.display());
    println!("cargo:rustc-link-arg-bins=-static-pie");
    Ok(())
}
