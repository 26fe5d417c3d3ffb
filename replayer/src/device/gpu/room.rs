//! How much memory restore points may take. Other commands, and other people's programs, may be using the same card.

use std::time::Duration;

use rewarp_trace::procfs::MemoryLimits;

/// This much of the device's always stays free, for a log, a larger stack and later allocations.
const HEADROOM: u64 = 4 << 30;
/// One restore point saves replaying all the way again. Further ones save little, so all together then take no more than
/// one part in so many of what would be free without them.
const PARTS_OF_DEVICE: u64 = 4;
const PARTS_OF_HOST: u64 = 4;
/// Bytes a second. It allows for copying them there and back, too.
const PINNING_SPEED: f64 = 1.3e9;

pub struct Room {
    pub free: u64,
    /// By restore points so far.
    pub taken: u64,
    /// How much the host may lend.
    pub on_host: u64,
}

impl Room {
    /// What the host can lend within this time.
    pub fn of_host(time: Duration) -> u64 {
        match (time.as_secs_f64() * PINNING_SPEED) as u64 {
            0 => 0,
            bytes => bytes.min(MemoryLimits::of(std::process::id()).left() / PARTS_OF_HOST),
        }
    }

    /// How many of a further restore point's `len` bytes the device holds, if there is room for it.
    pub fn on_device(&self, len: u64) -> Option<u64> {
        let spare = self.free.saturating_sub(HEADROOM);
        let fits = match self.taken {
            0 => len <= spare.saturating_add(self.on_host),
            taken => len <= spare && taken + len <= self.free.saturating_add(taken) / PARTS_OF_DEVICE,
        };
        fits.then_some(len.min(spare))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn six_commands_each_get_a_restore_point_and_leave_room() {
        let (mut free, state) = (79 * GIB, 3 * GIB);
        for command in 0..6 {
            let mut room = Room { free: free - state, taken: 0, on_host: 0 };
            while let Some(len) = room.on_device(state) {
                (room.free, room.taken) = (room.free - len, room.taken + len);
            }
            assert!(room.taken >= state, "command {command}");
            free = room.free;
        }
        assert!(free >= 2 * HEADROOM, "{free}");
    }

    #[test]
    fn the_host_makes_up_for_the_first_restore_point_alone() {
        let on_device = |taken, on_host| Room { free: 38 * GIB, taken, on_host }.on_device(41 * GIB);
        assert_eq!(
            [on_device(0, 8 * GIB), on_device(0, 6 * GIB), on_device(GIB, 99 * GIB)],
            [Some(34 * GIB), None, None]
        );
    }
}
