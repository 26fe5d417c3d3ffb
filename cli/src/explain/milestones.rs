//! The first lines of an answer, in a framework's terms.

use rewarp_analysis::explain::{Explained, Milestone, Role, milestones};
use rewarp_origin::{Action, Explanation, Link};
use serde_json::json;

use super::{Page, cause_text};
use crate::Result;
use crate::output::line::Line;
use crate::output::names::{element_json, phrase};
use crate::output::origins::action_text;

const STEPS_ARE_INFERRED: &str = "Steps are inferred from the backward passes, and count from 0.";

fn failure(explained: &Explained) -> String {
    match &explained.failure {
        Explanation::Fault(faulted) => match faulted.fault.offenders.first() {
            Some(offender) => format!("The run ended with {}, met", cause_text(&offender.cause).1),
            None => "The run ended with a fault, met".into(),
        },
        _ => "The run hung in a kernel that was launched".into(),
    }
}

fn value_of(link: Option<&Link>) -> String {
    link.and_then(|it| it.value).map_or("a value".into(), |it| it.to_string())
}

fn lines(
    Milestone { role, link, names, element, read, .. }: &Milestone,
    is_first: bool,
    explained: &Explained,
) -> [Option<Line>; 2] {
    let made = link.and_then(|it| it.made).map_or("value".into(), |it| it.to_string());
    let subject = match role {
        Role::Failed => failure(explained),
        Role::Made if is_first => format!("The {made} was made"),
        Role::Made => format!("The {made} behind that was made"),
        Role::Stored => "The value was stored".into(),
        Role::Uploaded => format!("Behind that is {}, copied from the host", value_of(*link)),
    };
    let how = link
        .filter(|it| matches!(it.action, Action::Computes { .. }))
        .map(|it| format!("It {}.", action_text(it)));
    let place = match (element, read) {
        (Some(element), _) => Some(format!("That went to {element}.")),
        (None, Some((load, element))) => {
            Some(format!("It had read {} from {element}.", value_of(Some(load))))
        }
        (None, None) => None,
    };
    let detail = how.into_iter().chain(place).reduce(|how, place| format!("{how} {place}"));
    [Some(format!("{subject}{}.", phrase(names)).into()), detail.map(Line::detail)]
}

impl Page<'_> {
    pub(super) fn milestones(&mut self, explained: &Explained) -> Result<()> {
        let all = milestones(self.trace, explained)?;
        if all.is_empty() {
            return Ok(());
        }
        self.lines
            .extend(all.iter().enumerate().flat_map(|(nth, it)| lines(it, nth == 0, explained)).flatten());
        self.lines.extend(all.iter().any(|it| it.names.step.is_some()).then(|| STEPS_ARE_INFERRED.into()));
        self.lines.push(Line::Gap);
        let json = |Milestone { role, launch, link, names, element, read }: &Milestone| {
            let value = link.and_then(|it| it.value).map(|it| it.to_string());
            json!({
                "role": role, "launch": launch, "value": value, "names": names, "element": element.as_ref().map(element_json),
                "read": read.as_ref().map(|(_, element)| element_json(element)),
            })
        };
        self.json["milestones"] = all.iter().map(json).collect();
        Ok(())
    }
}
