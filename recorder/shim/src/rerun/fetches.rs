//! Gives the host what it fetched from managed memory. The recorder saw that only when the host touched a page, but a
//! rerun takes no faults, so the bytes come with the call that gave the GPU the work.

use std::collections::HashMap;

use rewarp_trace::api_log::ApiLog;
use rewarp_trace::{Data, Error, Event, Trace};

use super::deliveries::Stores;
use super::process::Stop;
use super::{Rerun, ask};

/// By the number of the work that they are due after. It takes a pass over the trace.
pub type Fetches = HashMap<u64, Vec<(u64, Data)>>;

fn find(trace: &Trace) -> Result<Fetches, Error> {
    let mut all = Fetches::new();
    for item in trace.lean_events(0) {
        if let (_, Event::ApiLog(ApiLog::Fetched { address, data, after })) = item? {
            all.entry(after).or_default().push((address, data));
        }
    }
    // Bytes that the budget had no room for at first may have been logged later.
    for fetches in all.values_mut().filter(|it| it.iter().any(|(_, data)| data.is_withheld())) {
        let mut logged = std::collections::HashSet::new();
        logged.extend(fetches.iter().filter(|it| !it.1.is_withheld()).map(|it| (it.0, it.1.size())));
        fetches.retain(|(address, data)| !(data.is_withheld() && logged.contains(&(*address, data.size()))));
    }
    Ok(all)
}

impl Rerun {
    /// For the work with this number, whose call is at `event`.
    pub(super) fn fetched_after(&mut self, number: u64, event: u64) -> Result<Stores, Stop> {
        let all = match &mut self.fetches {
            Some(all) => all,
            unread => unread.insert(find(self.trace)?),
        };
        let mut stores = Vec::new();
        for (address, data) in all.remove(&number).unwrap_or_default() {
            if data.is_withheld() {
                self.lacks_results(address)?;
            } else if let Some(to) = self.live_rows(address, &data, event)? {
                stores.push((to, self.bytes_for(*to, &data, event)?));
            }
        }
        Ok(stores)
    }

    /// Fetched bytes are only those that differed from what the host had. So the rerun too must leave managed memory as it
    /// is, whatever copies and memsets do to it. Older traces have whole pages.
    pub(super) fn leave_managed(&self, mut stores: Stores) -> Result<Stores, Stop> {
        if self.fetches.is_some() && !stores.is_empty() {
            ask(|recording| stores.retain(|(to, _)| !recording.memory.is_managed(to.start)))?;
        }
        Ok(stores)
    }
}
