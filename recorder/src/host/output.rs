//! Puts what the program printed among its events.

use std::time::Instant;

use rewarp_ring::Consumer;
use rewarp_ring::host::Printed;
use rewarp_trace::host::{Channel, Host};
use rewarp_trace::{Event, Writer};

use crate::collector::Fallible;

/// Events are never thinned, and a program may pipe its results out. So each channel may keep this much at once, and
/// this much a second.
const BURST: f64 = (32 << 20) as f64;
const BYTES_PER_SECOND: f64 = (256 << 10) as f64;
const CHANNELS: [Channel; 2] = [Channel::Stdout, Channel::Stderr];

pub struct Output {
    lane: Consumer,
    /// Empty, or one that is ahead of the events.
    message: Vec<u8>,
    began: Instant,
    /// For each channel: when what it has kept is paid for, in seconds; and what is still to be reported as omitted.
    paid: [f64; 2],
    omitted: [u64; 2],
}

impl Output {
    pub fn new(lane: Consumer) -> Self {
        Output { lane, message: Vec::new(), began: Instant::now(), paid: [0.0; 2], omitted: [0; 2] }
    }

    /// Writes what was printed before the event at `mark` was sent, and gives its size.
    pub fn write_up_to(&mut self, mark: u64, writer: &mut Writer) -> Fallible<u64> {
        let (mut written, end) = (0, self.lane.sent());
        while !self.message.is_empty() || self.lane.position() < end {
            if self.message.is_empty() {
                self.lane.receive(&mut self.message)?;
            }
            let (printed, bytes) =
                Printed::split(&self.message).ok_or("the program wrote over the recorder's ring")?;
            if printed.mark > mark {
                break;
            }
            let (index, now) = (usize::from(printed.is_stderr), self.began.elapsed().as_secs_f64());
            let paid = self.paid[index].max(now) + bytes.len() as f64 / BYTES_PER_SECOND;
            if self.omitted[index] > 0 || paid - now > BURST / BYTES_PER_SECOND {
                self.omitted[index] += bytes.len() as u64;
            } else if !bytes.is_empty() {
                writer
                    .append(&Event::Host(Host::Output { channel: CHANNELS[index], bytes: bytes.to_vec() }))?;
                (self.paid[index], written) = (paid, written + bytes.len() as u64);
            }
            self.omitted[index] = self.omitted[index].saturating_add(printed.omitted);
            self.message.clear();
            if printed.omitted > 0 {
                self.write_omissions(writer)?;
            }
        }
        Ok(written)
    }

    pub fn write_omissions(&mut self, writer: &mut Writer) -> Fallible {
        for (channel, bytes) in
            CHANNELS.into_iter().zip(std::mem::take(&mut self.omitted)).filter(|it| it.1 > 0)
        {
            writer.append(&Event::Host(Host::Omitted { channel, bytes }))?;
        }
        Ok(())
    }
}
