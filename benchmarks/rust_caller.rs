//! The Rust half of rust_api.py, which gives it `cases.rs` and then one command a line:
//!
//!     load CASE SCRATCH PATH...   reads the buffers, launches, and writes the last one back
//!     capture REPEATS             puts that many launches in a graph
//!     time                        the microseconds of one replay
//!     host                        the microseconds that the host takes for one launch
//!     contexts PATH...            how many of three threads, each in a new context, get the result of `load`
//!
//! SCRATCH is `given` or `taken`, as the crate does when it has none. Each command is answered with a number.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::Instant;

include!("cases.rs");

type Handle = *mut c_void;

/// Calls a function of the driver by name, so that this program too links without CUDA.
macro_rules! cuda {
    ($name:ident($($value:expr => $type:ty),*)) => {
        unsafe {
            let found = dlsym(dlopen(c"libcuda.so.1".as_ptr().cast(), 2), concat!(stringify!($name), "\0").as_ptr());
            let function: Option<extern "C" fn($($type),*) -> i32> = std::mem::transmute(found);
            assert_eq!(function.expect("no NVIDIA driver")($($value),*), 0, stringify!($name));
        }
    };
}

unsafe extern "C" {
    fn dlopen(name: *const u8, flags: i32) -> Handle;
    fn dlsym(library: Handle, name: *const u8) -> Handle;
}

/// An address, and a size in bytes.
type Block = (u64, usize);

fn allocate(size: usize) -> Block {
    let mut address = 0;
    cuda!(cuMemAlloc_v2(&mut address => &mut u64, size.max(1) => usize));
    (address, size)
}

fn upload(path: &str) -> Block {
    let bytes = std::fs::read(path).unwrap();
    let block = allocate(bytes.len());
    cuda!(cuMemcpyHtoD_v2(block.0 => u64, bytes.as_ptr() => *const u8, block.1 => usize));
    cuda!(cuCtxSynchronize());
    block
}

fn download(block: Block) -> Vec<u8> {
    let mut bytes = vec![0; block.1];
    cuda!(cuCtxSynchronize());
    cuda!(cuMemcpyDtoH_v2(bytes.as_mut_ptr() => *mut u8, block.0 => u64, block.1 => usize));
    bytes
}

fn capture(stream: Handle, work: impl Fn()) -> Handle {
    let (mut graph, mut executable) = (null_mut(), null_mut());
    cuda!(cuStreamBeginCapture_v2(stream => Handle, 0 => i32));
    work();
    cuda!(cuStreamEndCapture(stream => Handle, &mut graph => &mut Handle));
    cuda!(cuGraphInstantiateWithFlags(&mut executable => &mut Handle, graph => Handle, 0 => u64));
    executable
}

fn replay(graph: Handle, stream: Handle) {
    cuda!(cuGraphLaunch(graph => Handle, stream => Handle));
}

/// The case must not read its result.
fn in_a_new_context(case: usize, paths: &[&str]) -> Vec<u8> {
    let mut context = null_mut();
    cuda!(cuCtxCreate_v2(&mut context => &mut Handle, 0 => u32, 0 => i32));
    let blocks: Vec<Block> = paths.iter().map(|path| upload(path)).collect();
    let result = blocks[blocks.len() - 1];
    cuda!(cuMemsetD8_v2(result.0 => u64, 255 => u8, result.1 => usize));
    launch(case, null_mut(), &blocks, None);
    let bytes = download(result);
    cuda!(cuCtxDestroy_v2(context => Handle));
    bytes
}

fn main() {
    let [mut context, mut stream, mut graph, mut start, mut end] = [null_mut(); 5];
    cuda!(cuInit(0 => u32));
    // A context of its own, where torch has the primary one.
    cuda!(cuCtxCreate_v2(&mut context => &mut Handle, 0 => u32, 0 => i32));
    cuda!(cuStreamCreate(&mut stream => &mut Handle, 1 => u32));
    cuda!(cuEventCreate(&mut start => &mut Handle, 0 => u32));
    cuda!(cuEventCreate(&mut end => &mut Handle, 0 => u32));
    let (mut case, mut blocks, mut scratch) = (0, Vec::<Block>::new(), None);
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let run = |case, blocks: &[Block], scratch| launch(case, stream, blocks, scratch);
        let answer = match line.split('\t').collect::<Vec<_>>()[..] {
            ["load", number, kind, ref paths @ ..] => {
                for (address, _) in blocks.drain(..).chain(scratch) {
                    cuda!(cuMemFree_v2(address => u64));
                }
                (case, blocks) = (number.parse().unwrap(), paths.iter().map(|path| upload(path)).collect());
                let needed = scratch_size(case, &blocks);
                scratch = (kind == "given").then(|| allocate(needed));
                // The first launch, which loads the code, is itself captured.
                replay(capture(stream, || run(case, &blocks, scratch)), stream);
                std::fs::write(paths[paths.len() - 1], download(blocks[blocks.len() - 1])).unwrap();
                needed as f64
            }
            ["capture", repeats] => {
                let repeats = repeats.parse().unwrap();
                graph = capture(stream, || (0..repeats).for_each(|_| run(case, &blocks, scratch)));
                0.0
            }
            ["time"] => {
                let mut milliseconds = 0.0;
                replay(graph, stream); // Keeps the GPU busy while the timed replay is queued.
                cuda!(cuEventRecord(start => Handle, stream => Handle));
                replay(graph, stream);
                cuda!(cuEventRecord(end => Handle, stream => Handle));
                cuda!(cuEventSynchronize(end => Handle));
                cuda!(cuEventElapsedTime(&mut milliseconds => &mut f32, start => Handle, end => Handle));
                1000.0 * f64::from(milliseconds)
            }
            ["host"] => {
                run(case, &blocks, scratch);
                let began = Instant::now();
                (0..20).for_each(|_| run(case, &blocks, scratch));
                let taken = began.elapsed();
                cuda!(cuCtxSynchronize());
                taken.as_secs_f64() * 1e6 / 20.0
            }
            ["contexts", ref paths @ ..] => std::thread::scope(|scope| {
                let expected = std::fs::read(paths[paths.len() - 1]).unwrap();
                let threads = [(); 3].map(|()| scope.spawn(move || in_a_new_context(case, paths)));
                threads.map(|thread| f64::from(thread.join().unwrap() == expected)).iter().sum()
            }),
            _ => panic!("no such command: {line}"),
        };
        println!("{answer}");
    }
}
