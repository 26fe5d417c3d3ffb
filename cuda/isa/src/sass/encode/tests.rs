//! Every instruction that probes are made of, as nvdisasm reads it on each architecture.

use std::process::Command;

use super::*;

fn disassemble(sm: u32, ops: impl Iterator<Item = Op>) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, ops.flat_map(|op| op.0.to_le_bytes()).collect::<Vec<_>>()).unwrap();
    let architecture = format!("SM{sm}{}", if sm == 90 { "a" } else { "" });
    let mut nvdisasm = Command::new(rewarp_toolkit::tool("nvdisasm"));
    let output = nvdisasm.args(["-ndf", "-b", &architecture]).arg(file.path()).output().unwrap();
    assert!(output.stderr.is_empty(), "sm_{sm}: {}", String::from_utf8_lossy(&output.stderr));
    let listing = String::from_utf8(output.stdout).unwrap();
    let texts = listing.lines().filter_map(|line| line.trim().strip_prefix("/*")?.split_once("*/"));
    texts.map(|(_, text)| text.replace(';', "").trim().to_owned()).collect()
}

#[test]
fn each_means_the_same_on_every_architecture() {
    for sm in [75, 80, 86, 89, 90, 100, 120] {
        let ([low, high], plain) = (add_wide(6, 2), if sm < 80 { ".SYS" } else { "" });
        // From sm_100 the carries that are not used are spelled out.
        let (one_carry, carries) = if sm < 100 { ("", "") } else { ("PT, ", "PT, PT, ") };
        let least = match sm {
            ..90 => "IMNMX.U32 R2,",
            100 => "VIMNMX.U32 R2, PT, PT,",
            _ => "VIMNMX.U32 R2,",
        };
        let mut forms = vec![
            (branch().with_target(sm, 0, 0x1_2340).when(2, false), "@!P2 BRA 0x12340"),
            (branch().with_target(sm, LEN, 0), "BRA 0x0"),
            (call_absolute().when(0, true), "@P0 CALL.ABS.NOINC 0x0"),
            (settle(), "NOP"),
            (set(4, 0x1234_5678), "MOV R4, 0x12345678"),
            (copy(5, 200), "MOV R5, R200"),
            (copy_uniform(5, 61), "MOV R5, UR61"),
            (special(4, SR_THREAD[1]), "S2R R4, SR_TID.Y"),
            (special(4, SR_BLOCK[2]), "S2R R4, SR_CTAID.Z"),
            (special(3, SR_STACK_FLOOR), "S2R R3, SR_LMEMHIOFF"),
            (clock(6), "CS2R R6, SR_CLOCKLO"),
            (nanoseconds(6), "CS2R R6, SR_GLOBALTIMERLO"),
            (constant(2, 4, 0x28), "LDC R2, c[0x4][0x28]"),
            (multiply_add(4, 5, 48, 6), "IMAD R4, R5, 0x30, R6"),
            (and(2, 6, 0xff0), "LOP3.LUT R2, R6, 0xff0, RZ, 0xc0, !PT"),
            (shift_wide(2, 6, 21), "SHF.R.U64 R2, R6, 0x15, R7"),
            (test(1, 4, Is::Below, 9, 0), "ISETP.LT.U32.AND P1, PT, R4, 0x9, P0"),
            (test(0, 4, Is::Above, 9, PT), "ISETP.GT.U32.AND P0, PT, R4, 0x9, PT"),
            (test(0, 4, Is::AtLeast, 9, PT), "ISETP.GE.U32.AND P0, PT, R4, 0x9, PT"),
            (test(0, 4, Is::Unequal, 9, PT), "ISETP.NE.U32.AND P0, PT, R4, 0x9, PT"),
            (compare(0, 6, Is::Equal, 2, 1), "ISETP.EQ.U32.AND P0, PT, R6, R2, P1"),
            (active_lanes(5), "VOTE.ANY R5, PT, PT"),
            (ballot(5, 1), "VOTE.ANY R5, PT, P1"),
            (special(7, SR_LANE), "S2R R7, SR_LANEID"),
            (special(4, SR_LOWER_LANES), "S2R R4, SR_LTMASK"),
            (and_register(4, 6, 5), "LOP3.LUT R4, R6, R5, RZ, 0xc0, !PT"),
            (count_ones(4, 5), "POPC R4, R5"),
            (highest_one(6, 5), "FLO.U32 R6, R5"),
            (shuffle(4, 5, 6), "SHFL.IDX PT, R4, R5, R6, 0x1f"),
            (any(2, 1), "VOTE.ANY P2, P1"),
            (save_predicates(2), "P2R R2, PR, RZ, 0x7f"),
            (restore_predicates(2), "R2P PR, R2, 0x7f"),
            (copy_uniform_predicate(3), "PLOP3.LUT P0, PT, PT, PT, UP3, 0x80, 0x0"),
            (store_local(0xff_e410, 4, 4), "STL.128 [0xffe410], R4"),
            (load_local(2, 2, 0xff_e408), "LDL.64 R2, [0xffe408]"),
            (load_local_at(5, 6), "LDL R5, [R6]"),
            (load_global_byte(sm, 3, 2), "LDG.E.U8.STRONG.GPU R3, [R2]"),
            (load_host_byte(sm, 4, 2), "LDG.E.U8.STRONG.SYS R4, [R2]"),
            (fetch_add(sm, 5, 2, 4), "ATOMG.E.ADD.STRONG.GPU PT, R5, [R2], R4"),
        ];
        let spelled = [
            (add(2, 3, 16), format!("IADD3 R2, {carries}R3, 0x10, RZ")),
            (low, format!("IADD3 R6, P0, {one_carry}R6, R2, RZ")),
            (high, format!("IADD3.X R7, {carries}R7, R3, RZ, P0, !PT")),
            (minimum(sm, 2, 3, 99), format!("{least} R3, 0x63, PT")),
            (store_global(sm, 2, 32, 4, 4), format!("STG.E.128{plain} [R2+0x20], R4")),
            (store_global(sm, 2, 0, 4, 1), format!("STG.E{plain} [R2], R4")),
        ];
        forms.extend(spelled.iter().map(|(op, text)| (*op, text.as_str())));
        if sm == 90 {
            let wait = "WARPGROUP.DEPBAR.LE gsb0, 0x0";
            let open = Op(0x000f_e600_0870_081c_0000_0008_201c_7df0);
            assert!(!open.closes_group() && open.closing_group().closes_group());
            forms.extend([
                (fence_for_products(), "WARPGROUP.ARRIVE"),
                (wait_for_products(), wait),
                (wait_for_products().with(PENDING_GROUPS, 5).waiting_for_all(), wait),
                (open, "HGMMA.64x8x16.F32 R28, R32, gdesc[UR8], R28"),
                (open.closing_group(), "HGMMA.64x8x16.F32 R28, R32, gdesc[UR8], R28, gsb0"),
            ]);
        }
        let listing = disassemble(sm, forms.iter().map(|(op, _)| *op));
        assert_eq!(listing, forms.iter().map(|(_, text)| *text).collect::<Vec<_>>(), "sm_{sm}");
    }
}
