use super::*;

const HEAD: &str = ".version 8.7\n.target sm_90a, debug\n.address_size 64\n";

fn parse(text: &str) -> Module {
    Module::parse(format!("{HEAD}{text}")).unwrap()
}

fn compile(program: &str, flags: &[&str]) -> String {
    std::fs::read_to_string(rewarp_toolkit::build(&rewarp_toolkit::program(program), flags)).unwrap()
}

#[test]
fn lays_out_parameters_as_ptxas_does() {
    let module = parse(
        ".entry k(.param .u8 a, .param .u64 .ptr .global .align 1 b, .param .align 4 .b8 c[6],
                  .param .align 64 .b8 d[128]) .maxntid 128, 1, 1 .pragma \"x\"; { ret; }",
    );
    assert_eq!(
        (module.version, module.target.as_str(), module.sm, module.debug),
        ((8, 7), "sm_90a", 90, true)
    );
    let kernel = module.function("k").unwrap();
    let layout: Vec<_> = kernel.parameters.iter().map(|p| (p.offset, p.variable.size)).collect();
    assert_eq!(layout, [(0, 1), (8, 8), (16, 6), (48, 128)]);
    assert_eq!(kernel.directive("maxntid"), Some(&[128, 1, 1][..]));
}

#[test]
fn reads_initialisers() {
    let module = parse(
        ".extern .global .u16 rows[2][2];
         .global .u16 rows[][2] = {{1}, {-1, 3}};
         .const .f32 half = 0.5, one = 0f3F800000;
         .global .attribute(.managed) .u64 pointers[4] = {0, generic(rows)+4, f};
         .global .u8 packed[2] = {0xFF00(generic(rows)), 0xFF00(0x1234)};
         .extern .shared .align 16 .b8 dynamic[];",
    );
    let [rows, half, one, pointers, packed, dynamic] = &module.variables[..] else { panic!() };
    let data = |variable: &Variable| variable.initializer.clone().unwrap();
    assert_eq!((rows.external, rows.size, data(rows).bytes), (false, 8, vec![1, 0, 0, 0, 255, 255, 3, 0]));
    assert_eq!([data(half).bytes, data(one).bytes], [0.5f32.to_le_bytes(), 1f32.to_le_bytes()]);
    let references = data(pointers).references;
    let summary: Vec<_> =
        references.iter().map(|r| (r.offset, r.symbol.as_str(), r.addend, r.generic)).collect();
    assert_eq!((pointers.managed, summary), (true, vec![(8, "rows", 4, true), (16, "f", 0, false)]));
    assert_eq!((data(packed).references[0].shift, data(packed).bytes[1]), (8, 0x12));
    assert_eq!((dynamic.external, dynamic.size, dynamic.align), (true, 0, 16));
}

#[test]
fn scopes_hide_registers_and_labels() {
    let module = parse(
        ".entry k() { .reg .b32 %r<4000000000>; // }
           again: mov.b32 %r1, (1 << 4) | 2; /* { */
           {.reg.pred p; .reg .b16 %r1; @!p bra again; again: mov.b16 %r1, -1;}
           list: .branchtargets again, end;
           brx.idx %r1, list;
           end: }",
    );
    let body = module.body(&module.functions[0]).unwrap();
    let operands: Vec<_> = body.instructions.iter().map(|i| i.operands.clone()).collect();
    use Operand::{Integer, Label, Labels, Register};
    assert_eq!(operands[0], [Register(0), Integer(18)]);
    assert_eq!(operands[1], [Label(2)]);
    assert_eq!(operands[2], [Register(2), Integer(-1)]);
    assert_eq!(operands[3], [Register(0), Labels(vec![0, 4])]);
    assert_eq!(body.instructions[1].guard, Some(Operand::Not(Box::new(Register(1)))));
    assert_eq!((body.instructions[3].line, body.registers[2].element.bits), (8, 16));
}

#[test]
fn keeps_instructions_that_it_has_never_seen() {
    let module = parse(
        ".entry k() { .reg .b32 a, b;
           wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {a, b}, a, b, 1, -1;
           cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [a+-8], [b, {a, a}];
           novel.x a, ?what?; }",
    );
    let body = module.body(&module.functions[0]).unwrap();
    assert_eq!(body.instructions[0].operands.len(), 5);
    assert_eq!(body.instructions[1].modifiers[3..5], ["2d", "shared::cluster"]);
    assert_eq!(body.instructions[1].operands[0], Operand::Address(Box::new(Operand::Register(0)), -8));
    assert_eq!(body.instructions[2].operands[1], Operand::Unknown("?what?"));
}

#[test]
fn reads_all_that_nvcc_writes_for_debugging() {
    let text = compile("virtual_call_host_vtable.cu", &["-G", "-ptx", "-arch=sm_90"]);
    for text in [text.replace('\n', "\r\n"), text.replace('\n', "\0"), text] {
        let module = Module::parse(text).unwrap();
        let bodies: Vec<_> = module.functions.iter().map(|f| module.body(f).unwrap()).collect();
        let all = || bodies.iter().flat_map(|body| &body.instructions);
        assert!(all().flat_map(|i| &i.operands).all(|operand| !matches!(operand, Operand::Unknown(_))));
        assert!(all().any(|i| i.listing().starts_with("call (retval0), %rd")));
        let info = module.section(".debug_info").unwrap();
        assert_eq!(info.bytes[..4], (info.bytes.len() as u32 - 4).to_le_bytes());
        assert_eq!(info.references[0].symbol, ".debug_abbrev");
        assert!(module.files.values().any(|path| path.ends_with("virtual_call_host_vtable.cu")));
    }
}

#[test]
fn follows_inlining() {
    let module = Module::parse(compile("hang_split_k.cu", &["-lineinfo", "-ptx", "-arch=sm_90"])).unwrap();
    let body = module.body(&module.functions[0]).unwrap();
    let timer = body.instructions.iter().find(|i| i.text.contains("%globaltimer")).unwrap();
    let location = body.locations[timer.location.unwrap() as usize];
    let strings = module.section(".debug_str").unwrap();
    let (_, at) =
        strings.labels.iter().find(|(label, _)| label == location.function_name.unwrap().0).unwrap();
    assert!(strings.bytes[*at as usize..].starts_with(b"_Z6now_nsv\0"));
    assert!(location.inlined_at.unwrap().line > location.place.line);
}

#[test]
fn damaged_text_is_an_error_and_never_a_panic() {
    let error = Module::parse("\n\nhello").unwrap_err();
    assert_eq!(error.to_string(), "PTX line 3: expected .version, with which PTX begins, found \"hello\"");
    assert!(Module::parse(format!("{HEAD}.global .u8 x = {};", "(".repeat(100_000))).is_err());
    let text = compile("hang_split_k.cu", &["-lineinfo", "-ptx", "-arch=sm_90"]);
    for (at, wrong) in
        (0..text.len()).step_by(7).zip(["é", "{", "\"", "[", "0x", "<", "/*", ""].iter().cycle())
    {
        if let Ok(module) = Module::parse(format!("{}{wrong}{}", &text[..at], &text[at + 1..])) {
            module.functions.iter().for_each(|function| drop(module.body(function)));
            drop(module.section(".debug_str"));
        }
    }
}
