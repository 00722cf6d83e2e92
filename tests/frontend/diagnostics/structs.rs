struct Point { x: i32, y: i32 }
struct Size { x: i32, y: i32 }
struct Pair<D: Float>(D, D);
struct Rows<const N: i32> { first: i32 }
struct Total<T: Triton> { sum: T::Tensor<f32>, live: Option<T::BoolTensor> }
struct Twice { a: i32, a: i32 } //~ E0203
struct Guard { n: i32 }

impl Drop for Guard {
    fn drop(&mut self) {}
}

impl Point {
    fn max(self, other: Point) -> Point { self }
}

fn area(size: Size) -> i32 { size.x * size.y }

fn count<const N: i32>(rows: Rows<N>) -> i32 { N }

#[kernel]
fn literals<T: Triton>(n: i32) {
    let a = Point { x: n }; //~ E0306
    let b = Point { x: n, y: n, z: n }; //~ E0306
    let c = Point { x: n, x: n, y: n }; //~ E0203
    let d = Point { x: 1.5, y: n }; //~ E0301
    let e = Point { x: n, ..Size { x: 1, y: 2 } }; //~ E0301
    let f = Piont { x: n, y: n }; //~ E0201
    let g = Point(n, n); //~ E0301
    let h = Pair(1.0); //~ E0303
    let i = Pair(n, n); //~ E0302
    let j = Pair(1.0_f32, 2.0_f64); //~ E0301
    let k = Twice { a: 1 };
    let l = Guard { n }; //~ E0103
    let m = Point { x: n, .. }; //~ E0102
}

#[kernel]
fn uses<T: Triton>(n: i32) {
    let p = Point { x: n, y: n };
    let a = p.xx; //~ E0306
    let b = n.abs; //~ E0306
    let c = (n, n).2; //~ E0306
    p.x = 1; //~ E0204
    area(p); //~ E0301
    let d = p == p; //~ E0302
    let e = p.min(p); //~ E0202
    let f = p.clone(); //~ E0202
    let g = Point::origin(); //~ E0202
    let h: Pair = Pair(1.0, 2.0); //~ E0303
    let i: Rows<4> = Rows::<8> { first: n }; //~ E0301
    count(Rows { first: n }); //~ E0305
}

#[kernel]
fn patterns<T: Triton>(n: i32) {
    let p = Point { x: n, y: n };
    let Point { x } = p; //~ E0306
    let Size { x, y } = p; //~ E0301
    let Point { x: 0, y } = p; //~ E0304
    let Pair(a, b, c) = Pair(1.0, 2.0); //~ E0303
}

#[kernel]
fn carried<T: Triton>(n: i32) {
    let mut total = Total::<T> { sum: T::zeros(&[8]), live: None };
    total.live = Some(n); //~ E0301
    for _ in 0..n {
        total.sum = T::zeros(&[16]); //~ E0401
    }
}

#[kernel]
fn in_a_condition<T: Triton>(n: i32) {
    if n == Point { x: n, y: n }.x {} //~ E0102
}

#[kernel]
fn base_first<T: Triton>(n: i32) {
    let p = Point { ..p, x: n }; //~ E0102
}

#[kernel]
fn as_a_parameter<T: Triton>(p: Point) {} //~ E0107
