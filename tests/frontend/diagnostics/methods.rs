struct Counter {
    count: i32,
}

impl Counter {
    fn new() -> Self {
        Self { count: 0 }
    }

    fn bump(&mut self) {
        self.count += 1;
    }

    fn peek(&self) -> i32 {
        self.count += 1; //~ E0204
        self.count
    }
}

fn swap(a: &mut i32, b: &mut i32) {
    (*a, *b) = (*b, *a);
}

#[kernel]
fn receivers<T: Triton>(n: i32) {
    let fixed = Counter::new();
    fixed.bump(); //~ E0204
    fixed.bmup(); //~ E0202
    fixed.new(); //~ E0202
    fixed.peek();
}

#[kernel]
fn references<T: Triton>(n: i32) {
    let (mut a, mut b) = (n, n);
    swap(&mut a, &mut a); //~ E0204
    swap(a, &mut b); //~ E0301
    let kept = &mut a; //~ E0103
}
