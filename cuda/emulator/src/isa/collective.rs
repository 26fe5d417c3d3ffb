//! Instructions that several threads carry out together.

use super::decoder::Decoder;
use super::types::Type;
use crate::run::{
    Barrier, Collective, Context, Control, LANES, Reduction, Source, Stop, Target, lanes, lanes_where,
};

impl Decoder<'_> {
    /// Makes the lanes in `members` meet. What `finish` emits runs once they have.
    pub fn collective(
        &mut self,
        members: Source,
        value: Source,
        finish: impl FnOnce(&mut Self) -> Option<()>,
    ) -> Option<()> {
        let before = self.take_action();
        finish(self)?;
        self.control =
            Control::Collective(Box::new(Collective { members, value, finish: self.take_action() }));
        before.into_iter().for_each(|action| self.push(action));
        Some(())
    }

    /// The member mask, which is the last operand. The old forms have none, and take the active lanes.
    fn members(&mut self) -> Option<Source> {
        match self.flag("sync") {
            true => self.source_of(self.operands().last()?, Type::B32),
            false => Some(self.uniform(|context| context.mask.into())),
        }
    }
}

fn set_results(
    context: &mut Context,
    (target, flag): (Target, Option<Target>),
    results: &[[u32; LANES]; 2],
) -> Result<(), Stop> {
    context.set_row(target.low, &results[0]);
    flag.into_iter().for_each(|flag| context.set_row(flag.low, &results[1]));
    Ok(())
}

pub fn shuffle(d: &mut Decoder) -> Option<()> {
    let mode = ["up", "down", "bfly", "idx"].iter().position(|mode| d.flag(mode))?;
    let (members, ty, targets) = (d.members()?, d.take_type()?, d.target_pair()?);
    let (value, choice, shape) = (d.source(1, ty)?, d.source(2, Type::B32)?, d.source(3, Type::B32)?);
    d.collective(members, value, |d| {
        d.emit(move |context| {
            let (values, choices, shapes) =
                (&context.warp.registers[0], context.row(choice.low), context.row(shape.low));
            let mut results = [[0; LANES]; 2];
            for lane in 0..LANES {
                let (own, choice) = (lane as i32, choices[lane] as i32 & 31);
                let (clamp, segment) = (shapes[lane] as i32 & 31, shapes[lane] as i32 >> 8 & 31);
                let bound = own & segment | clamp & !segment;
                let from =
                    [own - choice, own + choice, own ^ choice, own & segment | choice & !segment][mode];
                let valid = if mode == 0 { from >= bound } else { from <= bound };
                (results[0][lane], results[1][lane]) =
                    (values[if valid { from as usize % LANES } else { lane }], valid.into());
            }
            set_results(context, targets, &results)
        });
        Some(())
    })
}

/// Gives a lane's result and flag from the values that its partners brought, their mask, and the lane.
type Poll = Box<dyn Fn(&[u64; LANES], u32, usize) -> (u32, bool) + Send + Sync>;

/// `vote`, `match`, `redux` and `elect`.
pub fn poll(d: &mut Decoder) -> Option<()> {
    let (members, targets) = (d.members()?, d.target_pair()?);
    let mode = d.one_of(&["all", "any", "uni", "ballot", "add", "min", "max", "and", "or", "xor"]);
    let ty =
        if d.opcode() == "elect" { Type::B32 } else { d.take_type().filter(|ty| ty.format().is_none())? };
    let value = d.source(1, if d.opcode() == "vote" { Type::PRED } else { ty })?;
    let vote = |decide: fn(u32, u32) -> u32| -> Poll {
        Box::new(move |values, partners, _| {
            (decide(lanes_where(partners, |lane| values[lane] != 0), partners), false)
        })
    };
    let reduce = |combine: fn(i128, i128) -> i128| -> Poll {
        Box::new(move |values, partners, _| {
            (lanes(partners).map(|lane| ty.integer(values[lane])).reduce(combine).unwrap_or(0) as u32, false)
        })
    };
    let poll: Poll = match (d.opcode(), mode) {
        ("vote", Some("all")) => vote(|yes, all| (yes == all).into()),
        ("vote", Some("any")) => vote(|yes, _| (yes != 0).into()),
        ("vote", Some("uni")) => vote(|yes, all| (yes == 0 || yes == all).into()),
        ("vote", Some("ballot")) => vote(|yes, _| yes),
        ("match", Some("any")) => Box::new(|values, partners, own| {
            (lanes_where(partners, |lane| values[lane] == values[own]), false)
        }),
        ("match", Some("all")) => Box::new(|values, partners, own| {
            let is_unanimous = lanes(partners).all(|lane| values[lane] == values[own]);
            (if is_unanimous { partners } else { 0 }, is_unanimous)
        }),
        ("redux", Some("add")) => reduce(|a, b| a + b),
        ("redux", Some("min")) => reduce(i128::min),
        ("redux", Some("max")) => reduce(i128::max),
        ("redux", Some("and")) => reduce(|a, b| a & b),
        ("redux", Some("or")) => reduce(|a, b| a | b),
        ("redux", Some("xor")) => reduce(|a, b| a ^ b),
        ("elect", None) => Box::new(|_, partners, own| {
            (partners.trailing_zeros(), partners.trailing_zeros() as usize == own)
        }),
        _ => return None,
    };
    let same_for_partners = matches!(d.opcode(), "vote" | "redux");
    d.collective(members, value, |d| {
        d.emit(move |context| {
            let (values, mut results, mut latest) = (context.staged(), [[0; LANES]; 2], (0, (0, false)));
            for lane in lanes(context.mask) {
                let partners = context.partners(lane);
                if !same_for_partners || latest.0 != partners {
                    latest = (partners, poll(&values, partners, lane));
                }
                (results[0][lane], results[1][lane]) = (latest.1.0, latest.1.1.into());
            }
            set_results(context, targets, &results)
        });
        Some(())
    })
}

pub fn active_mask(d: &mut Decoder) -> Option<()> {
    let (_, target, mask) = (d.take_type()?, d.target()?, d.uniform(|context| context.mask.into()));
    d.copy(target, mask);
    Some(())
}

pub fn barrier(d: &mut Decoder) -> Option<()> {
    if d.flag("warp") {
        let members = d.members()?;
        return d.collective(members, Source::ZERO, |_| Some(()));
    }
    d.ignore(|modifier| matches!(modifier, "cta" | "aligned"));
    let kind = d.one_of(&["sync", "arrive", "red"])?;
    let (mut operands, mut vote, mut result) = (d.operands(), Source::ZERO, None);
    if kind == "red" {
        let reduction: Reduction = match d.one_of(&["popc", "and", "or"])? {
            "popc" => |[yes, _]| yes,
            "and" => |[_, no]| (no == 0).into(),
            _ => |[yes, _]| (yes != 0).into(),
        };
        let ([_, rest @ .., predicate], Some(_)) = (operands, d.take_type()) else { return None };
        (operands, vote, result) =
            (rest, d.source_of(predicate, Type::PRED)?, Some((d.target()?, reduction)));
    }
    let number = d.source_of(operands.first()?, Type::B32)?;
    let threads = if let Some(it) = operands.get(1) { Some(d.source_of(it, Type::B32)?) } else { None };
    d.control =
        Control::Barrier(Box::new(Barrier { number, threads, waits: kind != "arrive", vote, result }));
    Some(())
}
