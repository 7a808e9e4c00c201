//! Prints attn-sys's `bindings.rs`, from `abi/attn.h`. It needs libclang.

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
    print!("{bindings}");
    Ok(())
}
