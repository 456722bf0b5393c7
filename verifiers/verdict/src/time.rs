//! RFC 3339 times, as far as is needed to tell whether two are one.

/// A wanted time without an offset is a clock reading, in whatever zone the found one is in.
pub(crate) fn is_same(wanted: &str, found: &str) -> Option<bool> {
    if wanted == found {
        return Some(true);
    }
    let ((wanted, wanted_fraction, wanted_offset), (found, found_fraction, found_offset)) =
        (parse(wanted)?, parse(found)?);
    let shift = wanted_offset.map_or(Some(0), |wanted| Some(wanted - found_offset?))?;
    // Providers keep fewer digits of a second than they are sent.
    Some(wanted - shift == found && wanted_fraction.starts_with(found_fraction))
}

/// The clock reading in seconds, the digits of its fraction, and its offset in seconds.
fn parse(text: &str) -> Option<(i64, &str, Option<i64>)> {
    let (clock, rest) = text.split_at_checked(19)?;
    let number = |text: &str, start: usize, length: usize| {
        text.get(start..start + length)?.parse::<u16>().ok().map(i64::from)
    };
    let (year, month, day) = (number(clock, 0, 4)?, number(clock, 5, 2)?, number(clock, 8, 2)?);
    // Years start in March here, so that the leap day comes last.
    let (year, month) = if month < 3 { (year - 1, month + 9) } else { (year, month - 3) };
    let days = year * 365 + year / 4 - year / 100 + year / 400 + (month * 153 + 2) / 5 + day;
    let seconds =
        ((days * 24 + number(clock, 11, 2)?) * 60 + number(clock, 14, 2)?) * 60 + number(clock, 17, 2)?;
    let (fraction, zone) = rest.split_at(rest.find(['Z', 'z', '+', '-']).unwrap_or(rest.len()));
    let offset = match zone {
        "" => None,
        "Z" | "z" => Some(0),
        _ => Some(
            (number(zone, 1, 2)? * 60
                + number(zone.trim_start_matches(['+', '-']).replace(':', "").as_str(), 2, 2)?)
                * if zone.starts_with('-') { -60 } else { 60 },
        ),
    };
    Some((seconds, fraction.trim_start_matches('.').trim_end_matches('0'), offset))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_and_precision_do_not_matter_but_the_moment_does() {
        for (wanted, found, expected) in [
            ("2028-03-01T00:30:00+01:00", "2028-02-29T23:30:00.000Z", Some(true)),
            ("2027-01-01T00:00:00Z", "2026-12-31T19:00:00-05:00", Some(true)),
            ("2027-01-02T09:00:00.123456Z", "2027-01-02T09:00:00.123Z", Some(true)),
            ("2027-01-02T09:00:00", "2027-01-02T09:00:00+01:00", Some(true)),
            ("2027-01-02T09:00:00Z", "2027-01-02T09:00:00+01:00", Some(false)),
            ("2027-01-02T09:00:00Z", "2027-01-02T09:00:00", None),
            ("2027-01-02T09:00:00Z", "soon", None),
        ] {
            assert_eq!(is_same(wanted, found), expected, "{wanted} {found}");
        }
    }
}
