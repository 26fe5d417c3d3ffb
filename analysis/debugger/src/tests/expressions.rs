use super::*;

/// In thread (1,1,0), after R0 = -2, R1 = 1.5f and P0 = 1. R2 is lost, and R3 is written later.
fn show(text: &str, format: Format) -> String {
    let mut code = machine_code(&["FIRST", "SECOND"]);
    let registers = [("R0", 32), ("R1", 32), ("P0", 1), ("R2", 32), ("R3", 32)];
    code.registers = registers.map(|(name, bits)| Register { name: name.into(), bits }).into();
    (code.instructions[0].writes, code.instructions[0].clobbers) = (vec![0, 1, 2], vec![3]);
    code.instructions[1].writes = vec![4];
    let values = vec![-2i32 as u32, 1.5f32.to_bits(), 1, 99];
    let block = block(code, 4, vec![(33, Thread { values, ..thread(&[0, 1]) })]).unwrap();
    print(&block, 33, (1, Point { step: 1, level: 0 }), text, format)
}

fn check(cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        assert_eq!(show(text, Format::Natural), *expected, "{text}");
    }
}

#[test]
fn arithmetic_follows_c() {
    check(&[
        ("1 + 2 * 3 - 4 - 5", "-2"),
        ("(1 + 2) * 3 << 1 | 1", "19"),
        ("-7 / 2", "-3"),
        ("-7 % 2", "-1"),
        ("0u - 1", "4294967295"),
        ("-1 < 0u", "false"),
        ("-1 < 0l", "true"),
        ("2147483647 + 1", "-2147483648"),
        ("4294967295 + 1", "4294967296"),
        ("0xffffffff + 1", "0"),
        ("0x1e+1", "31"),
        ("~010 & 0xf", "7"),
        ("1 / 3.f", "0.33333334"),
        ("1 / 3.", "0.3333333333333333"),
        ("1e30f * 1e-2f", "1e28"),
        ("0. / 0", "nan"),
        ("-1 / 0.", "-inf"),
        ("!2 || 1 && 2 >= 2", "true"),
        ("0 && 1 / 0", "false"),
    ]);
}

#[test]
fn casts_and_the_rest_of_c_need_no_debug_information() {
    check(&[
        ("(unsigned char) 257", "1 '\\x01'"),
        ("(int) -2.9 + (long long) 1", "-1"),
        ("(bool) 0.5", "true"),
        ("(half) 0.1", "0.099975586"),
        ("(__nv_bfloat16) 257", "256"),
        ("static_cast<float>(1) / 4", "0.25"),
        ("sizeof(int [3][2]) + sizeof $R0 + sizeof(float4)", "44"),
        ("$R0 < 0 ? 'a' : 1 / 0", "97 'a'"),
        ("$R3 && 0", "false"),
        ("(const uint16_t *) 0x1000 + 2", "(const uint16_t *) 0x1004"),
        ("*(short *) 0x1000@3", "{1799, 1799, 1799}"),
        ("((int2 *) 0x1000)[1].y", "117901063"),
        ("(char *) (@shared int *) 8", "(char *) 0x10000000008"),
        ("*(int *) -2", "<unreadable>"),
        ("*(int *) 0x1000@0", "cannot repeat a value 0 times"),
        ("1@2", "the value is not in addressable memory"),
        ("sqrt(2)", "a recording cannot call functions"),
    ]);
}

#[test]
fn registers_and_indices_have_values() {
    check(&[
        ("$R0 * 2", "-4"),
        ("$p0", "1"),
        ("$pc", "(void *) 0x10"),
        ("threadIdx", "{x = 1, y = 1, z = 0}"),
        ("gridDim.x * blockDim.y + warpSize", "40"),
    ]);
    let formats = [Format::Hexadecimal, Format::Unsigned, Format::Character];
    assert_eq!(formats.map(|format| show("$R0", format)), ["0xfffffffe", "4294967294", "-2 '\\xfe'"]);
    assert_eq!(show("$R1", Format::Float), "1.5");
}

#[test]
fn what_depends_on_an_unknown_value_says_why_it_is_unknown() {
    check(&[("$R3", "<not yet set>"), ("$R2 + 1 > 0", "<not in the history>"), ("1 / $R3", "<not yet set>")]);
}

#[test]
fn mistakes_are_named() {
    check(&[
        ("1 / 0", "division by zero"),
        ("1 +", "syntax error: expected a value, found the end"),
        ("(1", "syntax error: expected ), found the end"),
        ("1 = 2", "syntax error: expected an operator, found \"= 2\""),
        ("12z", "syntax error: expected a number, found \"12z\""),
        ("1.5 % 2", "cannot apply an integer operator to a value of type double"),
        ("*1", "cannot look through a value of type int"),
        ("&$R0", "the value is not in addressable memory"),
        ("threadIdx.w", "uint3 has no member \"w\""),
        ("$R9", "this code has no register \"R9\""),
        ("$1", "there is no value $1 yet"),
    ]);
    assert!(show("é", Format::Natural).contains("build it with -G"));
    assert!(show(&"(".repeat(100_000), Format::Natural).contains("a shorter expression"));
}
