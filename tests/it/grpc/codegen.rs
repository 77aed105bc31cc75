//! The generated code is committed, so that the crate needs no build script.

use std::{env, fs, path::Path};

/// What remains of Rust code however it is formatted.
fn remove_formatting(code: &str) -> String {
    code.replace(|character: char| character.is_whitespace() || ",;{}".contains(character), "")
}

#[test]
fn generated_code_matches_the_proto_file() {
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/grpc");
    let descriptors = protox::compile(["catalog.proto"], [&example]).unwrap();
    let directory = tempfile::tempdir().unwrap();
    tonic_prost_build::configure()
        .emit_rerun_if_changed(false)
        .out_dir(directory.path())
        .compile_fds(descriptors)
        .unwrap();
    let fresh = fs::read_to_string(directory.path().join("shop.rs")).unwrap();

    let committed = example.join("generated.rs");
    if env::var_os("REGENERATE").is_some() {
        fs::write(&committed, &fresh).unwrap();
    }
    assert!(
        remove_formatting(&fresh) == remove_formatting(&fs::read_to_string(committed).unwrap()),
        "generated.rs is out of date: run `REGENERATE=1 cargo test --all-features generated_code`"
    );
}
