//! What the program printed, as lines for `log`, and where in the run a text was printed.

use rewarp_trace::host::{Channel, Host};
use rewarp_trace::{Event, Trace};
use serde_json::{Value, json};

use crate::Result;
use crate::output::text::size;

fn name(channel: Channel) -> &'static str {
    match channel {
        Channel::Stdout => "stdout",
        Channel::Stderr => "stderr",
    }
}

/// What was printed between two entries of the log. Each part has its text, or the number of bytes that were not kept.
#[derive(Default)]
pub struct Printed(Vec<(Channel, Vec<u8>, u64)>);

impl Printed {
    pub fn note(&mut self, event: Host) {
        match (event, self.0.last_mut()) {
            (Host::Output { channel, bytes }, Some((last, text, 0))) if channel == *last => {
                text.extend(bytes)
            }
            (Host::Output { channel, bytes }, _) => self.0.push((channel, bytes, 0)),
            (Host::Omitted { channel, bytes }, _) => self.0.push((channel, Vec::new(), bytes)),
            _ => {}
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take_lines(&mut self) -> Vec<String> {
        let mut lines = Vec::new();
        for (channel, text, omitted) in self.0.drain(..) {
            lines.extend(
                String::from_utf8_lossy(&text).lines().map(|line| format!("{}: {line}", name(channel))),
            );
            lines.extend((omitted > 0).then(|| format!("{} of {} left out", size(omitted), name(channel))));
        }
        lines
    }

    pub fn take_json(&mut self) -> Value {
        let part = |(channel, text, omitted): (_, Vec<u8>, u64)| json!({ "channel": name(channel), "text": String::from_utf8_lossy(&text), "omitted_bytes": omitted });
        self.0.drain(..).map(part).collect()
    }
}

/// How many launches had been made when `text` began to be printed for the `nth` time, counting from 0; and how often
/// it was printed.
pub fn find(trace: &Trace, text: &str, nth: u64) -> Result<(Option<u64>, u64)> {
    let (wanted, mut found, mut count) = (text.as_bytes(), None, 0);
    // For each channel, the end of its text that may yet be the start of a match, and each byte's launch.
    let mut tails: [(Vec<u8>, Vec<u64>); 2] = Default::default();
    for item in trace.lean_events(0) {
        match item? {
            (at, Event::Host(Host::Output { channel, bytes })) => {
                let ((tail, launches), mut next) = (&mut tails[channel as usize], 0);
                tail.extend(bytes);
                launches.resize(tail.len(), at.launch);
                while next + wanted.len() <= tail.len() && next < tail.len() {
                    if tail[next..].starts_with(wanted) {
                        found = found.or((count == nth).then_some(launches[next]));
                        (count, next) = (count + 1, next + wanted.len().max(1));
                    } else {
                        next += 1;
                    }
                }
                tail.drain(..next);
                launches.drain(..next);
            }
            (_, Event::Host(Host::Omitted { channel, .. })) => tails[channel as usize] = Default::default(),
            _ => {}
        }
    }
    Ok((found, count))
}
