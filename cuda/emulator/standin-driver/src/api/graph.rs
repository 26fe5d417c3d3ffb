//! The emulator has no graphs.

use super::lacking;
use crate::Result;

macro_rules! refuse {
    ($(<$($type:ident),*> $first:ident $($name:ident)*;)*) => {$(
        pub fn $first<$($type),*>($(_: $type),*) -> Result {
            lacking("graphs and stream capture")
        }
        $(pub use $first as $name;)*
    )*};
}

// By their number of arguments.
refuse! {
    <A> cuGraphExecDestroy;
    <A, B> cuGraphLaunch cuGraphNodeGetType cuGraphKernelNodeGetParams cuGraphKernelNodeGetParams_v2
        cuGraphMemcpyNodeGetParams cuGraphMemsetNodeGetParams cuGraphChildGraphNodeGetGraph;
    <A, B, C> cuGraphInstantiateWithFlags cuGraphInstantiateWithParams cuGraphExecUpdate_v2
        cuGraphExecKernelNodeSetParams cuGraphExecKernelNodeSetParams_v2 cuGraphExecChildGraphNodeSetParams
        cuGraphNodeSetEnabled cuGraphGetNodes cuGraphKernelNodeGetAttribute;
    <A, B, C, D> cuGraphExecUpdate cuGraphExecMemcpyNodeSetParams cuGraphExecMemsetNodeSetParams
        cuGraphGetEdges;
    <A, B, C, D, E> cuGraphInstantiate cuGraphInstantiate_v2 cuGraphGetEdges_v2;
}
