//! The functions that the driver links into every module.

mod heap;
mod printf;

use rewarp_trace::history::{Cause, Space};

use crate::Output;
use crate::run::{Action, Context, SpaceAddress, Window};

/// Bounds a string that has lost its terminator.
const MAX_STRING: usize = 1 << 20;

/// A call in one lane. `slots` are the offsets in the frame of the arguments, then of the result.
struct Invocation<'c, 'a> {
    context: &'c mut Context<'a>,
    lane: usize,
    slots: &'c [u64],
}

impl Invocation<'_, '_> {
    fn slot(&self, index: usize) -> SpaceAddress {
        SpaceAddress { space: Space::Parameter, address: u64::from(self.context.stack) + self.slots[index] }
    }

    fn fetch(&mut self, place: SpaceAddress, size: usize) -> Result<u64, Cause> {
        let mut bytes = [0; 8];
        self.context.fault_at(place, size as u64, 1).map_or(Ok(()), Err)?;
        self.context.peek(self.lane, place, &mut bytes[..size]);
        Ok(u64::from_le_bytes(bytes))
    }

    fn argument(&mut self, index: usize, size: usize) -> Result<u64, Cause> {
        self.fetch(self.slot(index), size)
    }

    /// At a generic address.
    fn load(&mut self, address: u64, size: usize) -> Result<u64, Cause> {
        self.fetch(Window::Generic.resolve(address), size)
    }

    fn string(&mut self, address: u64, limit: usize) -> Result<Vec<u8>, Cause> {
        let mut text = Vec::new();
        while text.len() < limit.min(MAX_STRING) {
            match self.load(address.wrapping_add(text.len() as u64), 1)? {
                0 => break,
                byte => text.push(byte as u8),
            }
        }
        Ok(text)
    }

    /// Stores the result, if the call takes one.
    fn give(&mut self, index: usize, bytes: &[u8]) {
        if index < self.slots.len()
            && self.context.fault_at(self.slot(index), bytes.len() as u64, 1).is_none()
        {
            self.context.write(self.lane, self.slot(index), bytes);
        }
    }

    fn say(&self, output: Output, text: &[u8]) {
        self.context.job.options.sink.inspect(|sink| sink(output, text));
    }
}

/// The action of calling an external function, if it is one that the driver provides.
pub fn builtin(name: &str, slots: Vec<u64>) -> Option<Action> {
    type Builtin = fn(&mut Invocation) -> Result<(), Cause>;
    let (arguments, function): (usize, Builtin) = match name {
        "vprintf" => (2, printf::print),
        "__assertfail" => (4, fail_assertion),
        "malloc" => (1, |call| allocate(call, 1, 1)),
        "__nv_aligned_device_malloc" => {
            (2, |call| call.argument(1, 8).and_then(|align| allocate(call, align, 2)))
        }
        "free" => {
            (1, |call| call.argument(0, 8).and_then(|address| heap::Heap::of(call.context).free(address)))
        }
        _ => return None,
    };
    (slots.len() >= arguments).then_some(())?;
    Some(Box::new(move |context| {
        context.in_turn()?;
        context.fault_lanes(|context, lane| function(&mut Invocation { context, lane, slots: &slots }).err())
    }))
}

fn allocate(call: &mut Invocation, align: u64, result: usize) -> Result<(), Cause> {
    let size = call.argument(0, 8)?;
    let address = heap::Heap::of(call.context).allocate(size, align).unwrap_or(0);
    call.give(result, &address.to_le_bytes());
    Ok(())
}

fn fail_assertion(call: &mut Invocation) -> Result<(), Cause> {
    let mut string = |index| {
        let text = call.argument(index, 8).and_then(|address| call.string(address, MAX_STRING));
        String::from_utf8_lossy(&text.unwrap_or_default()).into_owned()
    };
    let (condition, file, function) = (string(0), string(1), string(3));
    let (line, block, thread) =
        (call.argument(2, 4)?, call.context.block.index, call.context.thread_index(call.lane));
    let [block, thread] = [block, thread].map(|index| format!("[{},{},{}]", index.x, index.y, index.z));
    let text = format!(
        "{file}:{line}: {function}: block: {block}, thread: {thread} Assertion `{condition}` failed.\n"
    );
    call.say(Output::Assert, text.as_bytes());
    Err(Cause::Assert)
}
