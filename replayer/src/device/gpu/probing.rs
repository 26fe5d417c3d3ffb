//! Runs a launch with probes in it: gives them their memory, and reads what they leave there.

use std::mem::ManuallyDrop;

use rewarp_driver::abi::{
    DEVICE_RESERVED_SHARED_BYTES, FUNCTION_LOCAL_BYTES, FUNCTION_SHARED_BYTES, Handle, LIMIT_STACK_SIZE,
};
use rewarp_driver::{HostBuffer, Shape};
use rewarp_probes::{
    Disassembler, GRANULE, GRANULES, Guard, Kernel, Log, OFFENDER_LIST_LEN, Plan, SCRATCH_LEN, WINDOW_LEN,
};
use rewarp_trace::history::{End, Offender, Windows};
use rewarp_trace::{Dim3, History, Span};

use super::memory::{DEVICE_LOG, GUARD_TABLE, HOST_LOG, OFFENDER_LIST};
use super::modules::{Loaded, kernel_name, recorded_module};
use super::{Gpu, run};
use crate::Error;
use crate::device::{Call, Finish, Focus, Probing};

/// Shared memory is allotted in these units, and an access faults only past the last one.
const SHARED_UNIT: u32 = 128;
/// Room between the deepest known frame and the probes' memory. The driver's own functions, such as
/// `printf`, have frames that no attribute tells.
const STACK_MARGIN: u32 = 512;
const STACK_MARGIN_FOR_DRIVER: u32 = 4096;
/// How long an offender waits for others before it faults, and how long one that is outside the logged
/// block waits for that block to finish, or to fault.
const HOLD_MS: u32 = 150;
const HOLD_FOR_FOCUS_MS: u32 = 2_000;
const HOLD_FOR_FOCUS_FAULT_MS: u32 = 20_000;
const ROWS_PER_READ: u64 = 1024;

/// After a launch that does not complete, freeing this could wait for ever. The worker is about to end.
type SurvivingBuffer = ManuallyDrop<HostBuffer>;

impl Probing for Gpu {
    fn offenders(&mut self, call: &Call<'_>) -> Result<(Vec<Offender>, u64), Error> {
        let (disassembler, cubin) = (Disassembler::find()?, self.modules.machine_code(call)?);
        let kernel = Kernel::read(&cubin, kernel_name(call), &disassembler)?;
        let mut plan = self.plan(call, &kernel)?;
        let mut list = self.add_guard(call, &mut plan, HOLD_MS)?;
        Ok(match self.run_probed(call, &kernel, &plan)? {
            Finish::Completed => Default::default(),
            _ => rewarp_probes::read_offenders(list.bytes()),
        })
    }

    fn capture(&mut self, call: &Call<'_>, focus: Focus) -> Result<(History, Finish), Error> {
        let (disassembler, cubin) = (Disassembler::find()?, self.modules.machine_code(call)?);
        let kernel = Kernel::read(&cubin, kernel_name(call), &disassembler)?;
        let mut plan = self.plan(call, &kernel)?;
        let count = call.launch.block.volume() as u32;
        let threads = focus.warp.map_or(0..count, |warp| warp * 32..count.min(warp * 32 + 32));
        let cluster = call.launch.cluster.unwrap_or(Dim3::new(1, 1, 1));
        let Dim3 { x, y, z } = focus.block;
        let cluster_rank =
            cluster.rank_of(Dim3::new(x % cluster.x.max(1), y % cluster.y.max(1), z % cluster.z.max(1)))
                as u32;
        let log_at = |span: Span| Log {
            block: focus.block,
            cluster_rank,
            threads: threads.clone(),
            address: span.start,
            len: span.len as u32,
        };

        if focus.expected == Finish::Completed {
            let log = plan.log.insert(log_at(DEVICE_LOG)).clone();
            self.memory.map(DEVICE_LOG)?;
            let finish = self.run_probed(call, &kernel, &plan)?;
            if finish != Finish::Completed {
                let cause = if let Finish::Faulted(code) = finish {
                    crate::describe_code(code)
                } else {
                    "no end in time (see --timeout)".into()
                };
                return Err(Error::Probes(format!(
                    "the launch completes without probes, but with them it has {cause}"
                )));
            }
            let bytes = self.read_log(&log)?;
            self.memory.unmap(DEVICE_LOG)?;
            return Ok((kernel.history(&plan, &bytes, &End::Killed)?, finish));
        }

        plan.log = Some(log_at(HOST_LOG));
        let mut log =
            SurvivingBuffer::new(HostBuffer::at(self.driver, HOST_LOG.start, HOST_LOG.len as usize)?);
        let hold = if focus.has_offenders { HOLD_FOR_FOCUS_FAULT_MS } else { HOLD_FOR_FOCUS_MS };
        let list = (focus.expected != Finish::TimedOut)
            .then(|| self.add_guard(call, &mut plan, hold))
            .transpose()?;
        let finish = self.run_probed(call, &kernel, &plan)?;
        let history = kernel.history(
            &plan,
            log.bytes(),
            if finish == Finish::TimedOut { &End::TimedOut } else { &End::Killed },
        )?;
        if finish == Finish::Completed {
            list.into_iter().chain([log]).for_each(|buffer| drop(ManuallyDrop::into_inner(buffer)));
        }
        Ok((history, finish))
    }
}

impl Gpu {
    /// A plan with no log and no guard.
    fn plan(&mut self, call: &Call<'_>, kernel: &Kernel<'_>) -> Result<Plan, Error> {
        let [shared, local, stack_top] = self.measure_layout()?;
        let margin = if kernel.calls_driver() { STACK_MARGIN_FOR_DRIVER } else { STACK_MARGIN };
        let scratch = (stack_top as u32).saturating_sub(self.plain_stack(call)? + margin + SCRATCH_LEN) & !15;
        Ok(Plan {
            block_size: call.launch.block,
            windows: Windows { shared: Span::new(shared, WINDOW_LEN), local: Span::new(local, WINDOW_LEN) },
            scratch,
            extra_stack: margin + 4 * SCRATCH_LEN,
            log: None,
            guard: None,
        })
    }

    /// The size of a thread's stack in a plain run.
    fn plain_stack(&mut self, call: &Call<'_>) -> Result<u32, Error> {
        self.apply_limits(call)?;
        let function = self.modules.plain(call)?.prepare(call)?;
        Ok(self
            .driver
            .function_attribute(function, FUNCTION_LOCAL_BYTES)?
            .max(self.driver.limit(LIMIT_STACK_SIZE)? as u32))
    }

    fn measure_layout(&mut self) -> Result<[u64; 3], Error> {
        let (driver, out) = (self.driver, Span::new(DEVICE_LOG.start, 24));
        self.memory.map(out)?;
        let module = driver.load_module(include_bytes!("layout.ptx"))?;
        driver.launch(
            driver.function(module, "layout")?,
            Shape::linear(1, 1),
            Handle::NULL,
            &out.start.to_le_bytes(),
        )?;
        let bytes = driver.read(out.start, out.len)?;
        driver.unload_module(module)?;
        self.memory.unmap(out)?;
        Ok(std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index])))
    }

    /// Gives the list that the guard will fill.
    fn add_guard(
        &mut self,
        call: &Call<'_>,
        plan: &mut Plan,
        hold_ms: u32,
    ) -> Result<SurvivingBuffer, Error> {
        let driver = self.driver;
        let function = self.modules.plain(call)?.prepare(call)?;
        let used = driver
            .function_attribute(function, FUNCTION_SHARED_BYTES)?
            .saturating_add(call.launch.shared_bytes);
        let shared_limit = used.next_multiple_of(SHARED_UNIT)
            + driver.device_attribute(self.ordinal, DEVICE_RESERVED_SHARED_BYTES)?;
        plan.guard = Some(Guard {
            table: GUARD_TABLE.start,
            list: OFFENDER_LIST,
            shared_limit,
            focus_hold_ms: HOLD_MS,
            hold_ms,
        });
        Ok(ManuallyDrop::new(HostBuffer::at(driver, OFFENDER_LIST, OFFENDER_LIST_LEN)?))
    }

    /// Marks every address that may be valid. The driver keeps the host's side of all its own GPU addresses
    /// (heap, constant banks, windows) inaccessible or shared, so the process's map shows them.
    fn fill_guard_table(&mut self) -> Result<(), Error> {
        let maps =
            std::fs::read_to_string("/proc/self/maps").map_err(|error| Error::Worker(error.to_string()))?;
        let drivers = maps.lines().filter_map(|line| {
            let (range, permissions) = line.split_once(' ')?;
            let (start, end) = range.split_once('-')?;
            let span =
                Span::between(u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
            (permissions.starts_with("---") || permissions.get(3..4) == Some("s")).then_some(span)
        });
        let (reserved, backed) = self.memory.reserved_and_backed();
        let valid: Vec<_> = drivers.flat_map(|span| reserved.missing(span)).chain(backed).collect();
        self.memory.map(GUARD_TABLE)?;
        for span in valid
            .into_iter()
            .map(|span| span.rounded_out(GRANULE))
            .filter(|span| span.end() <= u64::from(GRANULES) * GRANULE)
        {
            self.driver.fill(GUARD_TABLE.start + span.start / GRANULE, span.len / GRANULE, 1, 1)?;
        }
        Ok(())
    }

    fn run_probed(&mut self, call: &Call<'_>, kernel: &Kernel<'_>, plan: &Plan) -> Result<Finish, Error> {
        let (driver, (_, module)) = (self.driver, recorded_module(call));
        let (limit, stack) = (driver.limit(LIMIT_STACK_SIZE)?, self.plain_stack(call)?);
        driver.set_limit(LIMIT_STACK_SIZE, (stack + plan.extra_stack).into())?;
        let mut probed = Loaded::new(driver, &kernel.probe(module, plan)?, module)?;
        if plan.guard.is_some() {
            probed.prepare(call)?;
            self.fill_guard_table()?;
        }
        let finish = run(driver, &mut probed, call)?;
        if finish == Finish::Completed {
            probed.unload()?;
            driver.set_limit(LIMIT_STACK_SIZE, limit)?;
            self.memory.unmap(GUARD_TABLE)?;
        }
        Ok(finish)
    }

    /// The rows that are in use: all up to one in which no thread has an entry.
    fn read_log(&self, log: &Log) -> Result<Vec<u8>, Error> {
        let (row, mut bytes) = (u64::from(log.row_len()), Vec::new());
        for piece in Span::new(0, log.limit().into()).pieces(row * ROWS_PER_READ) {
            bytes.extend(self.driver.read(log.address + piece.start, piece.len)?);
            if bytes[bytes.len() - row as usize..].iter().all(|&byte| byte == 0) {
                break;
            }
        }
        Ok(bytes)
    }
}
