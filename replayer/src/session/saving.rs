//! A copy of a trace with the session's histories in it.

use std::path::Path;

use rewarp_trace::history::Capture;
use rewarp_trace::{Draft, Writer};

use super::Session;
use crate::Error;

impl Session {
    /// Copies the trace to a draft beside `path`, with the fault and the latest histories. They then open with no device.
    pub fn save(&mut self, path: &Path, host_memory: bool) -> Result<Draft, Error> {
        if self.histories.is_past_first_window {
            self.workers
                .warn("the latest history is not saved, since only a long thread's first window can be");
        }
        let captures = self.histories.kept.clone().into_iter().filter(|capture| capture.memory.is_empty());
        let captures = captures.map(|it| Ok(Capture { memory: self.excerpts(&it)?, ..Capture::clone(&it) }));
        let captures = captures.collect::<Result<Vec<_>, Error>>()?;
        let mut writer = if host_memory {
            Writer::copy_of(&self.trace, path)?
        } else {
            self.copy_without_host_memory(path)?
        };
        self.histories.of_chaos.iter().try_for_each(|capture| writer.save_capture(capture))?;
        self.fault.iter().flatten().try_for_each(|fault| writer.save_fault(fault))?;
        captures.iter().try_for_each(|capture| writer.save_capture(capture))?;
        Ok(writer.take_draft()?)
    }

    /// Only chunks that something else names are copied, so those of an unfinished checkpoint stay behind too.
    fn copy_without_host_memory(&self, path: &Path) -> Result<Writer, Error> {
        let mut writer = Writer::continuing(&self.trace, self.trace.start(), path)?;
        writer.copy_run(&self.trace, self.trace.catalog().end.event, false, |_| {})?;
        writer.copy_saved(&self.trace)?;
        Ok(writer)
    }
}
