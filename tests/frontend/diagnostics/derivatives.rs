#[derivative(slop)] //~ E0201
fn misspelt(x: f32) -> f32 { x }
fn slope(x: f32) -> f32 { x }

#[derivative(slope)] //~ E0106
fn too_few_parameters(x: f32, y: f32) -> f32 { x * y }

#[derivative(|_, y| y)] //~ E0106
fn too_few_results(x: f32, y: f32) -> f32 { x * y }

#[derivative(|_| 1.0)] //~ E0106
fn sums<T: Triton>(x: T::Tensor<f32>) -> f32 { T::sum(x) }

#[derivative(|_, g| T::full::<f32>(&[8], g))] //~ E0401
fn wrong_shape<T: Triton>(x: T::Tensor<f32>) -> f32 { T::sum(x) }

#[derivative(|_, _| 1.0)]
fn loads<T: Triton>(p: T::Pointer<f32>, x: f32) -> f32 { T::load(p) * x } //~ E0106

#[derivative(3)] //~ E0106
fn no_function(x: f32) -> f32 { x }

#[derivative(slope)] //~ E0106
fn no_float(x: i32) -> f32 { x as f32 }

#[kernel]
fn helpers<T: Triton>(p: T::Pointer<f32>, x: f32) {
    let tile = T::load(p + T::arange(0, 4));
    misspelt(x);
    too_few_parameters(x, x);
    too_few_results(x, x);
    sums::<T>(tile);
    wrong_shape::<T>(tile);
    loads::<T>(p, x);
    no_function(x);
    no_float(1);
}

#[kernel]
#[differentiable(inputs = [weigth], outputs = [y])] //~ E0106
fn unknown<T: Triton>(weight: T::Pointer<f32>, y: T::Pointer<f32>) {}

#[kernel]
#[differentiable(inputs = [n], outputs = [y])] //~ E0106
fn scalar<T: Triton>(n: f32, y: T::Pointer<f32>) {}

#[kernel]
#[differentiable(inputs = [x])] //~ E0106
fn no_outputs<T: Triton>(x: T::Pointer<f32>) {}

#[kernel]
#[differentiable(inputs = [x], outputs = [x])] //~ E0203
fn taken<T: Triton>(x: T::Pointer<f32>) {}

#[kernel]
fn taken_vjp<T: Triton>() {}
