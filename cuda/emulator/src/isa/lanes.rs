//! Turns a function of one lane's values into an action for a warp.
//!
//! [`Decoder::words`] and [`Decoder::wide`] compute all 32 lanes in a loop that vectorises, so their
//! functions must be cheap and must accept anything. [`Decoder::scalar`] visits only the active lanes.
#![allow(unsafe_code)]

use super::decoder::Decoder;
use super::types::Type;
use crate::run::{Action, Context, LANES, Row, Source, Stop, Target, lanes};

/// Compiles an `#[inline(always)]` closure for the baseline processor and for AVX2, and picks one.
pub fn accelerated(action: impl Fn(&mut Context) -> Result<(), Stop> + Send + Sync + 'static) -> Action {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("bmi1")
    {
        // A closure inherits the features of the function that makes it.
        #[target_feature(enable = "avx2,fma,bmi1")]
        fn with_features(
            action: impl Fn(&mut Context) -> Result<(), Stop> + Send + Sync + 'static,
        ) -> Action {
            Box::new(move |context| action(context))
        }
        // SAFETY: the processor has these features.
        return unsafe { with_features(action) };
    }
    Box::new(action)
}

#[inline(always)]
fn rows<'c, const N: usize>(context: &'c Context, numbers: &[u32; N]) -> [&'c Row; N] {
    let mut rows = [&[0; LANES]; N];
    rows.iter_mut().zip(numbers).for_each(|(row, &number)| *row = context.row(number));
    rows
}

impl Decoder<'_> {
    /// Reads and writes only low words.
    pub fn words<const N: usize>(
        &mut self,
        target: Target,
        sources: [Source; N],
        function: impl Fn([u32; N]) -> u32 + Send + Sync + 'static,
    ) {
        let numbers = sources.map(|source| source.low);
        self.push(accelerated(
            #[inline(always)]
            move |context| {
                let (inputs, mut results) = (rows(context, &numbers), [0; LANES]);
                for (lane, result) in results.iter_mut().enumerate() {
                    let mut values = [0; N];
                    for n in 0..N {
                        values[n] = inputs[n][lane];
                    }
                    *result = function(values);
                }
                context.set_row(target.low, &results);
                Ok(())
            },
        ));
    }

    /// The function gets, and gives, each value as its low and high word.
    pub fn halves<const N: usize>(
        &mut self,
        target: Target,
        sources: [Source; N],
        function: impl Fn([[u32; 2]; N]) -> [u32; 2] + Send + Sync + 'static,
    ) {
        let (lows, highs) = (sources.map(|source| source.low), sources.map(|source| source.high));
        self.push(accelerated(
            #[inline(always)]
            move |context| {
                let (lows, highs) = (rows(context, &lows), rows(context, &highs));
                let (mut low, mut high) = ([0; LANES], [0; LANES]);
                for lane in 0..LANES {
                    let mut values = [[0; 2]; N];
                    for n in 0..N {
                        values[n] = [lows[n][lane], highs[n][lane]];
                    }
                    [low[lane], high[lane]] = function(values);
                }
                context.set_row(target.low, &low);
                context.set_row(target.high, &high);
                Ok(())
            },
        ));
    }

    pub fn wide<const N: usize>(
        &mut self,
        target: Target,
        sources: [Source; N],
        function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) {
        self.halves(
            target,
            sources,
            #[inline(always)]
            move |halves| {
                let mut values = [0; N];
                for n in 0..N {
                    values[n] = u64::from(halves[n][1]) << 32 | u64::from(halves[n][0]);
                }
                let result = function(values);
                [result as u32, (result >> 32) as u32]
            },
        );
    }

    pub fn scalar<const N: usize>(
        &mut self,
        target: Target,
        sources: [Source; N],
        function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) {
        self.scalars([target], sources, move |values| [function(values)]);
    }

    /// [`Decoder::scalar`] for a whole instruction, whose target is followed by sources of these types.
    pub fn compute<const N: usize>(
        &mut self,
        types: [Type; N],
        function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Option<()> {
        let (target, sources) = (self.target()?, self.typed_sources(types)?);
        self.scalar(target, sources, function);
        Some(())
    }

    pub fn scalars<const N: usize, const M: usize>(
        &mut self,
        targets: [Target; M],
        sources: [Source; N],
        function: impl Fn([u64; N]) -> [u64; M] + Send + Sync + 'static,
    ) {
        self.emit(move |context| {
            let (inputs, mut outputs) = (sources.map(|source| context.values(source)), [[0; LANES]; M]);
            for lane in lanes(context.mask) {
                let results = function(std::array::from_fn(|n| inputs[n][lane]));
                outputs.iter_mut().zip(results).for_each(|(output, result)| output[lane] = result);
            }
            targets.iter().zip(&outputs).for_each(|(&target, values)| context.set_values(target, values));
            Ok(())
        });
    }

    pub fn copy(&mut self, target: Target, source: Source) {
        if target.is_wide() {
            self.halves(target, [source], |[value]| value);
        } else {
            self.words(target, [source], |[value]| value);
        }
    }

    /// Extends an integer of up to 32 bits to the whole target.
    pub fn extend_into(&mut self, target: Target, source: Source, ty: Type) {
        let (kept, sign) = (ty.mask() as u32, u32::from(ty.is_signed()) << (ty.bits.min(32) - 1));
        let upper = u32::from(ty.is_signed()).wrapping_neg();
        self.halves(target, [source], move |[[a, _]]| {
            let value = (a & kept ^ sign).wrapping_sub(sign);
            [value, (value as i32 >> 31) as u32 & upper]
        });
    }

    /// A source whose low word holds the integer's value, whatever the register had above its bits.
    pub fn extended(&mut self, source: Source, ty: Type) -> Source {
        if ty.bits >= 32 {
            return source;
        }
        let scratch = self.scratch();
        self.extend_into(scratch, source, ty);
        scratch.into()
    }
}
