//! Writes attn-sys's `bindings.rs` from `abi/attn.h`, or another file if one is named. It needs
//! libclang.

const BINDINGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../attn-sys/src/bindings.rs");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bindings = bindgen::builder()
        .header(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../abi/attn.h"))
        .allowlist_item("(attn|ATTN)_.*")
        .derive_default(true)
        .layout_tests(false) // they would tie the output to one pointer width
        .merge_extern_blocks(true)
        .prepend_enum_name(false)
        .translate_enum_integer_types(true)
        .use_core()
        .formatter(bindgen::Formatter::Prettyplease)
        .generate()?;
    Ok(bindings.write_to_file(std::env::args_os().nth(1).unwrap_or(BINDINGS.into()))?)
}
