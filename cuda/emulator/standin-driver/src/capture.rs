//! Stream capture: work on these streams becomes nodes of a graph, and does not run.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;

use crate::graph::{GRAPHS, Graph};
use crate::stream::Stream;
use crate::work::Work;
use crate::{Result, lock, require};

const ILLEGAL_STATE: Status = Status(401);
pub const UNSUPPORTED: Status = Status(900);
const INVALIDATED: Status = Status(901);
const MERGE: Status = Status(902);
const UNMATCHED: Status = Status(903);
const UNJOINED: Status = Status(904);
pub const ISOLATION: Status = Status(905);
pub const CAPTURED_EVENT: Status = Status(907);

/// A graph that is being captured, and the nodes that a stream's next one depends on.
#[derive(Clone)]
pub struct CapturePoint {
    graph: Handle,
    after: Vec<Handle>,
}

struct Member {
    stream: Arc<Stream>,
    place: CapturePoint,
    is_origin: bool,
    is_invalidated: bool,
}

static MEMBERS: Mutex<Vec<Member>> = Mutex::new(Vec::new());

fn with_member<T>(stream: &Arc<Stream>, action: impl FnOnce(&mut Member) -> T) -> Option<T> {
    lock(&MEMBERS).iter_mut().find(|member| Arc::ptr_eq(&member.stream, stream)).map(action)
}

pub fn place_of(stream: &Arc<Stream>) -> Option<CapturePoint> {
    with_member(stream, |member| member.place.clone())
}

/// As a `CUstreamCaptureStatus`.
pub fn status(stream: &Arc<Stream>) -> i32 {
    with_member(stream, |member| 1 + i32::from(member.is_invalidated)).unwrap_or(0)
}

/// The graph, and the nodes that the stream's next one depends on. They stay in place until it gets more work.
pub fn last_nodes(stream: &Arc<Stream>) -> Option<(Handle, *const Handle, usize)> {
    with_member(stream, |Member { place, .. }| (place.graph, place.after.as_ptr(), place.after.len()))
}

/// For a call that cannot be captured. As with the driver, it invalidates the capture.
pub fn forbid(stream: &Arc<Stream>) -> Result {
    require(with_member(stream, |member| member.is_invalidated = true).is_none(), UNSUPPORTED)
}

pub fn begin(stream: Arc<Stream>) -> Result {
    require(place_of(&stream).is_none(), ILLEGAL_STATE)?;
    let place = CapturePoint { graph: GRAPHS.add(Graph::default()), after: Vec::new() };
    lock(&MEMBERS).push(Member { stream, place, is_origin: true, is_invalidated: false });
    Ok(())
}

/// `None` if the stream is not being captured.
pub fn add(stream: &Arc<Stream>, work: impl FnOnce() -> Result<Work>) -> Option<Result> {
    let place = place_of(stream)?;
    let node = work().and_then(|work| GRAPHS.get(place.graph)?.add(&place.after, work));
    with_member(stream, |member| node.map(|node| member.place.after = vec![node]))
}

/// `stream` waits for an event that was recorded at `place`.
pub fn join(stream: Arc<Stream>, place: &CapturePoint) -> Result {
    let joined = with_member(&stream, |member| {
        require(member.place.graph == place.graph, MERGE)?;
        member.place.after.retain(|node| !place.after.contains(node));
        member.place.after.extend(&place.after);
        Ok(())
    });
    joined.unwrap_or_else(|| {
        let mut members = lock(&MEMBERS);
        require(members.iter().any(|member| member.place.graph == place.graph), Status::INVALID_VALUE)?;
        members.push(Member { stream, place: place.clone(), is_origin: false, is_invalidated: false });
        Ok(())
    })
}

pub fn end(stream: &Arc<Stream>) -> Result<Handle> {
    let (last, is_origin) =
        with_member(stream, |it| (it.place.clone(), it.is_origin)).ok_or(ILLEGAL_STATE)?;
    require(is_origin, UNMATCHED)?;
    let members: Vec<_> = lock(&MEMBERS).extract_if(.., |member| member.place.graph == last.graph).collect();
    let graph = GRAPHS.remove(last.graph)?;
    require(members.iter().all(|member| !member.is_invalidated), INVALIDATED)?;
    // Every other stream must have been waited for: the origin's last nodes are the graph's.
    let leading_on: HashSet<_> = graph.edges().into_iter().map(|(from, _)| from).chain(last.after).collect();
    require(graph.nodes().iter().all(|node| leading_on.contains(node)), UNJOINED)?;
    GRAPHS.set(last.graph, graph);
    Ok(last.graph)
}
