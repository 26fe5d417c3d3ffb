//! `cudaGraphSetConditional` works only inside a graph. Replay has none, so kernels are given a function that
//! stores to [`CONDITIONS`] instead.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::OnceLock;

use rewarp_driver::Driver;
use rewarp_image::cubin::Cubin;
use rewarp_trace::conditional::CONDITIONS;

use crate::Error;

const SETTER: &str = "cudaGraphSetConditional";

/// `image` with its calls redirected, if it is a cubin that has any.
pub fn redirect<'a>(driver: &Driver, image: &'a [u8]) -> Result<Cow<'a, [u8]>, Error> {
    let Ok(cubin) = Cubin::parse(image) else { return Ok(image.into()) };
    let Some(symbol) = cubin.symbols.iter().position(|it| it.name == SETTER && it.section.is_none()) else {
        return Ok(image.into());
    };
    // A worker has one context, for as long as it lives.
    static ADDRESS: OnceLock<Result<u64, Error>> = OnceLock::new();
    let address = ADDRESS.get_or_init(|| load_setter(driver)).clone()?;
    Ok(cubin.resolve(&HashMap::from([(symbol, address)]))?.into())
}

fn load_setter(driver: &Driver) -> Result<u64, Error> {
    let (start, mask) = (CONDITIONS.start, CONDITIONS.len - 1);
    let ptx = format!(
        ".version 7.0\n.target sm_52\n.address_size 64
        .visible .func set(.param .b64 condition, .param .b32 value) {{
            .reg .b64 %at; .reg .b32 %value;
            ld.param.b64 %at, [condition]; ld.param.b32 %value, [value];
            shl.b64 %at, %at, 2; and.b64 %at, %at, {mask}; add.u64 %at, %at, {start};
            st.global.b32 [%at], %value; ret;
        }}
        .visible .global .u64 pointer = set;
        .visible .entry kernel() {{ ret; }}"
    );
    let module = driver.load_module(&driver.link(&ptx)?)?;
    driver.function(module, "kernel")?;
    Ok(u64::from_le_bytes(driver.read_on_new_stream(driver.variable(module, "pointer")?.0)?))
}
