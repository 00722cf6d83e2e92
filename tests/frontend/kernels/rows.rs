//! Uses much of the language, as a seed for mutants.
use core::f32::consts::LN_2;

const LIMIT: i32 = 1 << 4;
type Tile<T, D> = <T as Triton>::Tensor<D>;

fn larger<T: Triton, D: Num>(a: Tile<T, D>, b: Tile<T, D>) -> Tile<T, D> {
    if a > b { a } else { b }
}

mod index {
    pub fn split(position: i32, width: i32) -> (i32, i32) {
        if width <= 0 {
            return (0, 0);
        }
        (position / width, position % width)
    }
}

/// Scales each row by its largest element.
#[kernel]
#[launch(grid = [cdiv(n, BLOCK)], num_warps = 4)]
#[tune(BLOCK = [16, 32], key = [n])]
pub fn rows<T: Triton, D: Float, const BLOCK: i32 = 16, const CLIP: bool = true>(
    x: T::Pointer<D>,
    n: i32,
    scale: f32,
) where
    T::I32Tensor: Comparison<i32, BoolTensor = T::BoolTensor>,
{
    let (row, column) = index::split(T::program_id(Axis::X), n);
    let mut total = T::zeros::<D>(&[BLOCK]);
    let mut weight = 0.5;
    let limit;
    limit = match column {
        0 | 1 => LIMIT,
        2..=7 if CLIP => row.min(3),
        _ => -1,
    };
    'tiles: for start in (0..n).step_by(BLOCK as usize).rev() {
        let at = T::arange(0, BLOCK) + start;
        let mut tries = 0u8;
        while tries < 3 && start != limit {
            tries += 1;
            if tries == 2 {
                continue 'tiles;
            }
            weight *= scale.sqrt() * LN_2;
        }
        total = total + T::load(x.add_offsets(at), Some(at.lt(n) & !at.eq(row)), None, &[]);
    }
    let top = T::reduce::<D, D>(total, 0, larger::<T, D>, true);
    let steps = loop {
        break [1, 2][1] >> 1;
    };
    T::store(x.add_offsets(T::arange(0, BLOCK) * steps), total / top * D::from_f64(weight as f64));
}
