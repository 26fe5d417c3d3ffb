//! Sizes, times, shares and addresses as users type them.

use std::time::Duration;

use rewarp_recorder::KeepLast;

/// A positive number, and the unit after it.
fn split(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok().filter(|&number| number > 0.0)?, unit.trim()))
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    let parsed = split(text).and_then(|(number, unit)| {
        let power =
            |prefix| ["K", "M", "G", "T"].iter().position(|it| *it == prefix).map(|index| index as i32 + 1);
        let scale = match unit.to_uppercase().as_str() {
            "" | "B" => 1.0,
            unit => match (unit.strip_suffix("IB"), unit.strip_suffix('B')) {
                (None, Some(prefix)) => 1000_f64.powi(power(prefix)?),
                (prefix, _) => 1024_f64.powi(power(prefix.unwrap_or(unit))?),
            },
        };
        Some((number * scale).min(2_f64.powi(60)) as u64).filter(|&bytes| bytes > 0)
    });
    parsed.ok_or("it must be a size, such as 500M or 8GiB")
}

pub fn size_or_zero(text: &str) -> Result<u64, &'static str> {
    if text.trim() == "0" { Ok(0) } else { size(text) }
}

pub fn rate(text: &str) -> Result<u64, &'static str> {
    size(text.trim().trim_end_matches("/s"))
}

fn seconds_in(unit: &str) -> Option<f64> {
    Some(match unit.to_lowercase().as_str() {
        "ms" | "msec" => 0.001,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86400.0,
        _ => return None,
    })
}

/// A number with no unit is of seconds.
pub fn time(text: &str) -> Result<Duration, &'static str> {
    let with_unit = || split(text).and_then(|(number, unit)| Some(number * seconds_in(unit)?));
    let time =
        text.trim().parse().ok().or_else(with_unit).and_then(|it| Duration::try_from_secs_f64(it).ok());
    time.filter(|it| !it.is_zero())
        .ok_or("it must be a positive number of seconds, or a time such as 30s, 10min or 2h")
}

/// The value of `--keep-last`.
#[derive(Clone)]
pub struct Kept {
    pub value: KeepLast,
    /// What to tell the user, if the text could mean either a size or a time.
    pub reading: Option<String>,
}

pub fn keep_last(text: &str) -> Result<Kept, &'static str> {
    let refusal = "it must be a size, such as 500M or 8G, or a time, such as 30s, 10min or 2h";
    let (number, unit) = split(text).filter(|(_, unit)| !unit.is_empty()).ok_or(refusal)?;
    let value = match unit != "M" && seconds_in(unit).is_some() {
        true => time(text).map(KeepLast::Time),
        false => size(text).map(KeepLast::Size),
    };
    let reading = match unit {
        "m" => Some(format!("{number} minutes; write {number}MiB for a size")),
        "M" => Some(format!("{number} MiB; write {number}min for a time")),
        _ => None,
    };
    let reading = reading.map(|it| format!("--keep-last {number}{unit} is taken as {it}"));
    Ok(Kept { value: value.map_err(|_| refusal)?, reading })
}

pub fn percent(text: &str) -> Result<f64, &'static str> {
    let parsed = split(text).filter(|&(number, unit)| number <= 100.0 && ["", "%"].contains(&unit));
    parsed.map(|(number, _)| number / 100.0).ok_or("it must be a percentage above 0 and up to 100")
}

pub fn address(text: &str) -> Result<u64, std::num::ParseIntError> {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_told_apart() {
        assert_eq!(["2k", "1.5 MiB", "3GB", "7"].map(size), [2048, 3 << 19, 3_000_000_000, 7].map(Ok));
        assert_eq!(keep_last("10M").map(|it| it.value), Ok(KeepLast::Size(10 << 20)));
        assert_eq!(keep_last("10m").map(|it| it.value), Ok(KeepLast::Time(Duration::from_secs(600))));
        assert_eq!(["90", "9e1", "90s", "1.5 min", "90000ms"].map(time), [Ok(Duration::from_secs(90)); 5]);
        assert!(["0s", "-1", "inf", "s", "3 apples", "1h30m"].map(time).iter().all(Result::is_err));
        assert_eq!((rate("1M/s"), percent("5%")), (Ok(1 << 20), Ok(0.05)));
        for bad in ["", "10", "0s", "-1G", "1X", "G", "1e3G", "1iB"] {
            assert!(keep_last(bad).is_err(), "{bad}");
        }
    }
}
