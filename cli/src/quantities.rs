//! Sizes, times and shares as users type them.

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

pub fn rate(text: &str) -> Result<u64, &'static str> {
    size(text.trim().trim_end_matches("/s"))
}

pub fn keep_last(text: &str) -> Result<KeepLast, &'static str> {
    let parsed = split(text).and_then(|(number, unit)| {
        let seconds = match unit {
            "" => return None,
            "ms" => 0.001,
            "s" | "sec" => 1.0,
            "m" | "min" => 60.0,
            "h" => 3600.0,
            "d" => 86400.0,
            _ => return size(text).ok().map(KeepLast::Size),
        };
        Duration::try_from_secs_f64(number * seconds).ok().map(KeepLast::Time)
    });
    parsed.ok_or("it must be a size, such as 500M or 8G, or a time, such as 30s, 10min or 2h")
}

pub fn percent(text: &str) -> Result<f64, &'static str> {
    let parsed = split(text).filter(|&(number, unit)| number <= 100.0 && ["", "%"].contains(&unit));
    parsed.map(|(number, _)| number / 100.0).ok_or("it must be a percentage above 0 and up to 100")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_told_apart() {
        assert_eq!(["2k", "1.5 MiB", "3GB", "7"].map(size), [2048, 3 << 19, 3_000_000_000, 7].map(Ok));
        assert_eq!(keep_last("10M"), Ok(KeepLast::Size(10 << 20)));
        assert_eq!(keep_last("10m"), Ok(KeepLast::Time(Duration::from_secs(600))));
        assert_eq!((rate("1M/s"), percent("5%")), (Ok(1 << 20), Ok(0.05)));
        for bad in ["", "10", "0s", "-1G", "1X", "G", "1e3G", "1iB"] {
            assert!(keep_last(bad).is_err(), "{bad}");
        }
    }
}
