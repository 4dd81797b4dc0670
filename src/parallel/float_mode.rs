//! The floating-point mode that all work runs in.

/// Runs `function` with rounding to nearest, exceptions masked and subnormal numbers flushed to zero, then
/// restores the thread's mode. Callers differ in all three, and results must not.
pub fn in_standard_mode<R>(function: impl FnOnce(FloatMode) -> R) -> R {
    run_in_mode(mode::STANDARD, |old| function(FloatMode(old)))
}

/// A saved floating-point mode. The caller's callbacks run in the mode that its thread had.
#[derive(Clone, Copy)]
pub struct FloatMode(mode::Register);

impl FloatMode {
    pub fn run<R>(self, function: impl FnOnce() -> R) -> R {
        run_in_mode(self.0, |_| function())
    }
}

fn run_in_mode<R>(new: mode::Register, function: impl FnOnce(mode::Register) -> R) -> R {
    // Kept out of line, so that no arithmetic is moved across the change of mode.
    #[inline(never)]
    fn call<R>(function: impl FnOnce() -> R) -> R {
        std::hint::black_box(function)()
    }
    let old = std::mem::DropGuard::new(mode::swap(new), |old| _ = mode::swap(old));
    std::hint::black_box(call(|| function(*old)))
}

#[cfg(target_arch = "x86_64")]
mod mode {
    /// MinGW's `pow` and `exp` run on the x87 unit, which has a mode and flags of its own.
    const USES_X87: bool = cfg!(all(windows, target_env = "gnu"));

    #[derive(Clone, Copy)]
    pub struct Register {
        mxcsr: u32,
        x87_environment: [u32; 7],
    }
    /// MXCSR with every exception masked, flush-to-zero and denormals-are-zero, and the x87 unit's initial state.
    pub const STANDARD: Register =
        Register { mxcsr: 0x9fc0, x87_environment: [0x37f, 0, 0xffff, 0, 0, 0, 0] };

    pub fn swap(new: Register) -> Register {
        use std::arch::asm;
        let mut old = STANDARD;
        // SAFETY: the pointers are valid, and `new` is `STANDARD` or was read from the registers. The x87 stack is
        // empty in both environments.
        unsafe {
            asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old.mxcsr, in(reg) &raw const new.mxcsr);
            if USES_X87 {
                let (saved, loaded) = (&raw mut old.x87_environment, &raw const new.x87_environment);
                asm!("fnstenv [{}]", "fldenv [{}]", in(reg) saved, in(reg) loaded);
            }
        }
        old
    }
}

#[cfg(target_arch = "aarch64")]
mod mode {
    /// FPCR and FPSR, which together hold what MXCSR does: the mode, and the exception flags.
    #[derive(Clone, Copy)]
    pub struct Register {
        control: u64,
        status: u64,
    }
    /// Flush-to-zero, which covers operands and results, with no trap enabled and no flag set.
    pub const STANDARD: Register = Register { control: 1 << 24, status: 0 };

    pub fn swap(new: Register) -> Register {
        let mut old = STANDARD;
        // SAFETY: `new` is `STANDARD` or was read from the registers.
        unsafe {
            std::arch::asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) old.control, in(reg) new.control);
            std::arch::asm!("mrs {}, fpsr", "msr fpsr, {}", out(reg) old.status, in(reg) new.status);
        }
        old
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("nystep supports only the architectures x86_64 and aarch64");
