//! What several commands print or write in the same way.

pub(crate) mod comparison;
pub(crate) mod defects;
pub(crate) mod destination;
pub(crate) mod incomplete;
pub(crate) mod interruption;
pub(crate) mod line;
pub(crate) mod names;
pub(crate) mod origins;
pub(crate) mod races;
pub(crate) mod sites;
pub(crate) mod text;
pub(crate) mod trust;
