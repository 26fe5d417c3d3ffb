//! A launch as a message: fixed words, and then its parameters. Encoding it as an event would be a fifth of what the shim
//! adds to a launch, so that is left to the collector.

use rewarp_trace::{Dim3, KernelId, Launch, StreamId};

const WORDS: usize = 14;

/// What comes before the parameters.
#[inline]
pub fn head_of(launch: &Launch) -> [[u8; 4]; WORDS] {
    let &Launch { kernel, stream, grid, block, shared_bytes, cooperative, cluster, .. } = launch;
    let (has_cluster, cluster) = (cluster.is_some(), cluster.unwrap_or_default());
    #[rustfmt::skip]
    let words = [
        kernel.0, stream.0, grid.x, grid.y, grid.z, block.x, block.y, block.z,
        shared_bytes, cooperative.into(), has_cluster.into(), cluster.x, cluster.y, cluster.z,
    ];
    words.map(u32::to_le_bytes)
}

/// `None` if the message is too short.
pub fn decode(message: &[u8]) -> Option<Launch> {
    let (head, parameters) = message.split_at_checked(4 * WORDS)?;
    let word = |index: usize| u32::from_le_bytes(head.as_chunks().0[index]);
    let dim = |first| Dim3::new(word(first), word(first + 1), word(first + 2));
    Some(Launch {
        kernel: KernelId(word(0)),
        stream: StreamId(word(1)),
        grid: dim(2),
        block: dim(5),
        shared_bytes: word(8),
        parameters: parameters.to_vec(),
        cooperative: word(9) != 0,
        cluster: (word(10) != 0).then(|| dim(11)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_survives() {
        let launch = Launch {
            kernel: KernelId(1),
            stream: StreamId(2),
            grid: Dim3::new(3, 4, 5),
            block: Dim3::new(6, 7, 8),
            shared_bytes: 9,
            parameters: vec![10, 11, 12],
            cooperative: true,
            cluster: Some(Dim3::new(13, 14, 15)),
        };
        let message = [head_of(&launch).as_flattened(), &launch.parameters].concat();
        assert_eq!((decode(&message), decode(&message[..55])), (Some(launch), None));
    }
}
