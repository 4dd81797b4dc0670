// scripts/build-ptx generates this file from the rules: see ../lower/loops.

#include "wide_loop.cuh"

// rule=clean-polar
struct Loop0 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = true, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        GradientInput<ACCESS> s0;
        ColumnInput<float, 0> s1(cursor);
        RowInput<float, 1> s2;
        const float u3 = context.get_constant(0);
        const float u4 = context.get_constant(1);
        SumOutput<float, 2> s3;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s3[index] = square(fmin(fmax(((s0[index] * s1[index]) * s2[index]), u3), u4));
            }
        }, s0, s1, s2, s3);
    }
};
KERNEL(loop_0, Launch, launch, Loop0::BLOCKS) { run_loop<Loop0>(launch); }

// rule=clean-polar
struct Loop1 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = true, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        ProductInput<true, 0> s0(cursor);
        float v1[16];
        GradientInput<ACCESS> s1;
        ColumnInput<float, 2> s2(cursor);
        RowInput<float, 3> s3;
        const float u5 = context.get_constant(0);
        const float u6 = context.get_constant(1);
        const float u7 = double(*context.get_elements<double>(4));
        float v8[16];
        CodesInput<5> s4(context, context.get_constant(2));
        ColumnInput<float, 6> s5(cursor);
        RowInput<float, 7> s6;
        const float u12 = (context.get_constant(3) - double(*context.get_elements<double>(8)));
        const float u13 = double(*context.get_elements<double>(9));
        float v14[16];
        const float u15 = context.get_input(1);
        float v16[16];
        SumOutput<float, 10> s7;
        SumOutput<float, 11> s8;
        MatrixOutput<uint16_t, 12, Access::Vector> s9;
        MatrixOutput<uint16_t, 13, Access::Vector> s10;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v1[index] = s0[index];
                v8[index] = (fmin(fmax(((s1[index] * s2[index]) * s3[index]), u5), u6) * u7);
                v14[index] = (((v1[index] + ((s4[index] * s5[index]) * s6[index])) * u12) + (v8[index] * u13));
                v16[index] = (((v14[index] - v8[index]) * u15) + v8[index]);
                s7[index] = square(v14[index]);
                s8[index] = square(v16[index]);
                s9[index] = v14[index];
                s10[index] = v16[index];
            }
        }, s0, s1, s2, s3, s4, s5, s6, s7, s8, s9, s10);
    }
};
KERNEL(loop_1, Launch, launch, Loop1::BLOCKS) { run_loop<Loop1>(launch); }

// rule=clean-polar
struct Loop2 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        ProductInput<true, 0> s0(cursor);
        MatrixInput<uint16_t, 2, Access::Vector> s1;
        float v2[16];
        RowSumsOutput<float, 3> s2;
        MatrixOutput<uint16_t, 4, Access::Vector> s3;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = s1[index] + -1.0f * s0[index];
                s2[index] = square(v2[index]);
                s3[index] = v2[index];
            }
        }, s0, s1, s2, s3);
    }
};
KERNEL(loop_2, Launch, launch, Loop2::BLOCKS) { run_loop<Loop2>(launch); }

// rule=clean-polar
struct Loop3 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<uint16_t, 0, Access::Vector> s0;
        RowInput<float, 1> s1;
        ColumnSumsOutput<float, 2> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s2[index] = square((s0[index] * s1[index]));
            }
        }, s0, s1, s2);
    }
};
KERNEL(loop_3, Launch, launch, Loop3::BLOCKS) { run_loop<Loop3>(launch); }

// rule=clean-polar
struct Loop4 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<uint16_t, 0, Access::Vector> s0;
        RowInput<float, 1> s1;
        ColumnInput<float, 2> s2(cursor);
        CodesOutput<3> s3(context, context.get_constant(0));
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s3[index] = ((s0[index] * s1[index]) * s2[index]);
            }
        }, s0, s1, s2, s3);
    }
};
KERNEL(loop_4, Launch, launch, Loop4::BLOCKS) { run_loop<Loop4>(launch); }

// rule=clean-polar
struct Loop5 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        ProductInput<true, 0> s0(cursor);
        MatrixInput<uint16_t, 2, Access::Vector> s1;
        float v2[16];
        MatrixOutput<uint16_t, 3, Access::Vector> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = s1[index] + -1.0f * s0[index];
                s2[index] = v2[index];
            }
        }, s0, s1, s2);
    }
};
KERNEL(loop_5, Launch, launch, Loop5::BLOCKS) { run_loop<Loop5>(launch); }

// rule=clean-polar
struct Loop6 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        RowSumsOutput<double, 1> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s1[index] = square(double(s0[index]));
            }
        }, s0, s1);
    }
};
KERNEL(loop_6, Launch, launch, Loop6::BLOCKS) { run_loop<Loop6>(launch); }

// rule=clean-polar
struct Loop7 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        RowInput<float, 1> s1;
        float v2[16];
        MatrixInput<float, 2, Access::Vector> s2;
        float v4[16];
        const float u5 = context.get_constant(0);
        const float u6 = context.get_constant(1);
        float v7[16];
        MatrixOutput<uint16_t, 3, Access::Vector> s3;
        MatrixOutput<uint16_t, 4, Access::Vector> s4;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = (s0[index] * s1[index]);
                v4[index] = ((s2[index] * s1[index]) * s1[index]);
                v7[index] = ((u5 * v4[index]) + (u6 * v2[index]));
                s3[index] = v2[index];
                s4[index] = v7[index];
            }
        }, s0, s1, s2, s3, s4);
    }
};
KERNEL(loop_7, Launch, launch, Loop7::BLOCKS) { run_loop<Loop7>(launch); }

// rule=clean-polar
struct Loop8 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<uint16_t, 0, Access::Vector> s0;
        const float u1 = context.get_constant(0);
        MatrixInput<uint16_t, 1, Access::Vector> s1;
        const float u3 = context.get_constant(1);
        float v4[16];
        MatrixOutput<uint16_t, 2, Access::Vector> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v4[index] = ((u1 * s0[index]) + (u3 * s1[index]));
                s2[index] = v4[index];
            }
        }, s0, s1, s2);
    }
};
KERNEL(loop_8, Launch, launch, Loop8::BLOCKS) { run_loop<Loop8>(launch); }

// rule=clean-polar
struct Loop9 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<uint16_t, 0, Access::Vector> s0;
        RowInput<float, 1> s1;
        float v2[16];
        MatrixOutput<uint16_t, 2, Access::Vector> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = (s0[index] * s1[index]);
                s2[index] = v2[index];
            }
        }, s0, s1, s2);
    }
};
KERNEL(loop_9, Launch, launch, Loop9::BLOCKS) { run_loop<Loop9>(launch); }

// rule=clean-polar
struct Loop10 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<uint16_t, 0, Access::Vector> s0;
        SumOutput<float, 1> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s1[index] = square(s0[index]);
            }
        }, s0, s1);
    }
};
KERNEL(loop_10, Launch, launch, Loop10::BLOCKS) { run_loop<Loop10>(launch); }

// rule=clean-polar
struct Loop11 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = true, WRITES_WEIGHTS = true;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        ProductInput<true, 0> s0(cursor);
        MatrixInput<uint16_t, 2, Access::Vector> s1;
        float v2[16];
        const float u3 = double(*context.get_elements<double>(3));
        const float u4 = context.get_constant(0);
        const float u5 = context.get_constant(1);
        GradientInput<ACCESS> s2;
        UpdateOutput<4, ACCESS> s3;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = s1[index] + 1.0f * s0[index];
                s3[index] = (fmin(fmax((v2[index] * u3), u4), u5) * heaviside(fabs(s2[index])));
            }
        }, s0, s1, s2, s3);
    }
};
KERNEL(loop_11, Launch, launch, Loop11::BLOCKS) { run_loop<Loop11>(launch); }

// rule=clean-polar
struct Loop12 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        ProductInput<true, 0> s0(cursor);
        MatrixInput<uint16_t, 2, Access::Vector> s1;
        float v2[16];
        RowSumsOutput<float, 3> s2;
        ColumnSumsOutput<float, 4> s3;
        MatrixOutput<uint16_t, 5, Access::Vector> s4;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = s1[index] + -1.0f * s0[index];
                s2[index] = square(v2[index]);
                s3[index] = square(v2[index]);
                s4[index] = v2[index];
            }
        }, s0, s1, s2, s3, s4);
    }
};
KERNEL(loop_12, Launch, launch, Loop12::BLOCKS) { run_loop<Loop12>(launch); }

// rule=clean-polar momentum_bits=32
struct Loop13 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = true, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b100000;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        ProductInput<true, 0> s0(cursor);
        float v1[16];
        GradientInput<ACCESS> s1;
        ColumnInput<float, 2> s2(cursor);
        RowInput<float, 3> s3;
        const float u5 = context.get_constant(0);
        const float u6 = context.get_constant(1);
        const float u7 = double(*context.get_elements<double>(4));
        float v8[16];
        MatrixInput<float, 5, ACCESS> s4;
        const float u10 = (context.get_constant(2) - double(*context.get_elements<double>(6)));
        const float u11 = double(*context.get_elements<double>(7));
        float v12[16];
        const float u13 = context.get_input(1);
        float v14[16];
        SumOutput<float, 8> s5;
        SumOutput<float, 9> s6;
        MatrixOutput<uint16_t, 10, Access::Vector> s7;
        MatrixOutput<uint16_t, 11, Access::Vector> s8;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v1[index] = s0[index];
                v8[index] = (fmin(fmax(((s1[index] * s2[index]) * s3[index]), u5), u6) * u7);
                v12[index] = (((v1[index] + s4[index]) * u10) + (v8[index] * u11));
                v14[index] = (((v12[index] - v8[index]) * u13) + v8[index]);
                s5[index] = square(v12[index]);
                s6[index] = square(v14[index]);
                s7[index] = v12[index];
                s8[index] = v14[index];
            }
        }, s0, s1, s2, s3, s4, s5, s6, s7, s8);
    }
};
KERNEL(loop_13, Launch, launch, Loop13::BLOCKS) { run_loop<Loop13>(launch); }

// rule=clean-polar momentum_bits=32
struct Loop14 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b1000;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        ProductInput<true, 0> s0(cursor);
        MatrixInput<uint16_t, 2, Access::Vector> s1;
        float v2[16];
        float v3[16];
        MatrixOutput<float, 3, ACCESS> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = s1[index] + -1.0f * s0[index];
                v3[index] = flush(v2[index]);
                s2[index] = v3[index];
            }
        }, s0, s1, s2);
    }
};
KERNEL(loop_14, Launch, launch, Loop14::BLOCKS) { run_loop<Loop14>(launch); }

// rule=clean-polar rank=64
struct Loop15 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = true, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        GradientInput<ACCESS> s0;
        ColumnInput<float, 0> s1(cursor);
        RowInput<float, 1> s2;
        const float u3 = context.get_constant(0);
        const float u4 = context.get_constant(1);
        const float u5 = double(*context.get_elements<double>(2));
        float v6[16];
        MatrixInput<uint16_t, 3, Access::Vector> s3;
        CodesInput<4> s4(context, context.get_constant(2));
        ColumnInput<float, 5> s5(cursor);
        RowInput<float, 6> s6;
        const float u11 = (context.get_constant(3) - double(*context.get_elements<double>(7)));
        const float u12 = double(*context.get_elements<double>(8));
        float v13[16];
        const float u14 = context.get_input(1);
        float v15[16];
        SumOutput<float, 9> s7;
        SumOutput<float, 10> s8;
        MatrixOutput<uint16_t, 11, Access::Vector> s9;
        MatrixOutput<uint16_t, 12, Access::Vector> s10;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v6[index] = (fmin(fmax(((s0[index] * s1[index]) * s2[index]), u3), u4) * u5);
                v13[index] = (((s3[index] + ((s4[index] * s5[index]) * s6[index])) * u11) + (v6[index] * u12));
                v15[index] = (((v13[index] - v6[index]) * u14) + v6[index]);
                s7[index] = square(v13[index]);
                s8[index] = square(v15[index]);
                s9[index] = v15[index];
                s10[index] = v13[index];
            }
        }, s0, s1, s2, s3, s4, s5, s6, s7, s8, s9, s10);
    }
};
KERNEL(loop_15, Launch, launch, Loop15::BLOCKS) { run_loop<Loop15>(launch); }

// rule=clean-polar rank=64
struct Loop16 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<uint16_t, 0, Access::Vector> s0;
        RowSumsOutput<float, 1> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s1[index] = square(s0[index]);
            }
        }, s0, s1);
    }
};
KERNEL(loop_16, Launch, launch, Loop16::BLOCKS) { run_loop<Loop16>(launch); }

// rule=clean-polar rank=64
struct Loop17 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = true, WRITES_WEIGHTS = true;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        MatrixInput<uint16_t, 0, Access::Vector> s0;
        const float u1 = double(*context.get_elements<double>(1));
        const float u2 = context.get_constant(0);
        const float u3 = context.get_constant(1);
        GradientInput<ACCESS> s1;
        UpdateOutput<2, ACCESS> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s2[index] = (fmin(fmax((s0[index] * u1), u2), u3) * heaviside(fabs(s1[index])));
            }
        }, s0, s1, s2);
    }
};
KERNEL(loop_17, Launch, launch, Loop17::BLOCKS) { run_loop<Loop17>(launch); }

// rule=clean-polar rank=64
struct Loop18 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<uint16_t, 0, Access::Vector> s0;
        RowSumsOutput<float, 1> s1;
        ColumnSumsOutput<float, 2> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s1[index] = square(s0[index]);
                s2[index] = square(s0[index]);
            }
        }, s0, s1, s2);
    }
};
KERNEL(loop_18, Launch, launch, Loop18::BLOCKS) { run_loop<Loop18>(launch); }

// rule=clean-polar
struct Loop19 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = true, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        ProductInput<false, 0> s0(cursor);
        float v1[16];
        GradientInput<ACCESS> s1;
        ColumnInput<float, 2> s2(cursor);
        RowInput<float, 3> s3;
        const float u5 = context.get_constant(0);
        const float u6 = context.get_constant(1);
        const float u7 = double(*context.get_elements<double>(4));
        float v8[16];
        CodesInput<5> s4(context, context.get_constant(2));
        ColumnInput<float, 6> s5(cursor);
        RowInput<float, 7> s6;
        const float u12 = (context.get_constant(3) - double(*context.get_elements<double>(8)));
        const float u13 = double(*context.get_elements<double>(9));
        float v14[16];
        const float u15 = context.get_input(1);
        float v16[16];
        SumOutput<float, 10> s7;
        SumOutput<float, 11> s8;
        MatrixOutput<float, 12, Access::Vector> s9;
        MatrixOutput<float, 13, Access::Vector> s10;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v1[index] = s0[index];
                v8[index] = (fmin(fmax(((s1[index] * s2[index]) * s3[index]), u5), u6) * u7);
                v14[index] = (((v1[index] + ((s4[index] * s5[index]) * s6[index])) * u12) + (v8[index] * u13));
                v16[index] = (((v14[index] - v8[index]) * u15) + v8[index]);
                s7[index] = square(v14[index]);
                s8[index] = square(v16[index]);
                s9[index] = v14[index];
                s10[index] = v16[index];
            }
        }, s0, s1, s2, s3, s4, s5, s6, s7, s8, s9, s10);
    }
};
KERNEL(loop_19, Launch, launch, Loop19::BLOCKS) { run_loop<Loop19>(launch); }

// rule=clean-polar
struct Loop20 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        ProductInput<false, 0> s0(cursor);
        MatrixInput<float, 2, Access::Vector> s1;
        float v2[16];
        RowSumsOutput<float, 3> s2;
        MatrixOutput<float, 4, Access::Vector> s3;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = s1[index] + -1.0f * s0[index];
                s2[index] = square(v2[index]);
                s3[index] = v2[index];
            }
        }, s0, s1, s2, s3);
    }
};
KERNEL(loop_20, Launch, launch, Loop20::BLOCKS) { run_loop<Loop20>(launch); }

// rule=clean-polar
struct Loop21 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        RowInput<float, 1> s1;
        ColumnSumsOutput<float, 2> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s2[index] = square((s0[index] * s1[index]));
            }
        }, s0, s1, s2);
    }
};
KERNEL(loop_21, Launch, launch, Loop21::BLOCKS) { run_loop<Loop21>(launch); }

// rule=clean-polar
struct Loop22 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        RowInput<float, 1> s1;
        ColumnInput<float, 2> s2(cursor);
        CodesOutput<3> s3(context, context.get_constant(0));
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s3[index] = ((s0[index] * s1[index]) * s2[index]);
            }
        }, s0, s1, s2, s3);
    }
};
KERNEL(loop_22, Launch, launch, Loop22::BLOCKS) { run_loop<Loop22>(launch); }

// rule=clean-polar
struct Loop23 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        ProductInput<false, 0> s0(cursor);
        MatrixInput<float, 2, Access::Vector> s1;
        float v2[16];
        MatrixOutput<float, 3, Access::Vector> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = s1[index] + -1.0f * s0[index];
                s2[index] = v2[index];
            }
        }, s0, s1, s2);
    }
};
KERNEL(loop_23, Launch, launch, Loop23::BLOCKS) { run_loop<Loop23>(launch); }

// rule=clean-polar
struct Loop24 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        RowInput<float, 1> s1;
        float v2[16];
        MatrixInput<float, 2, Access::Vector> s2;
        float v4[16];
        const float u5 = context.get_constant(0);
        const float u6 = context.get_constant(1);
        float v7[16];
        MatrixOutput<float, 3, Access::Vector> s3;
        MatrixOutput<float, 4, Access::Vector> s4;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = (s0[index] * s1[index]);
                v4[index] = ((s2[index] * s1[index]) * s1[index]);
                v7[index] = ((u5 * v4[index]) + (u6 * v2[index]));
                s3[index] = v2[index];
                s4[index] = v7[index];
            }
        }, s0, s1, s2, s3, s4);
    }
};
KERNEL(loop_24, Launch, launch, Loop24::BLOCKS) { run_loop<Loop24>(launch); }

// rule=clean-polar
struct Loop25 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        const float u1 = context.get_constant(0);
        MatrixInput<float, 1, Access::Vector> s1;
        const float u3 = context.get_constant(1);
        float v4[16];
        MatrixOutput<float, 2, Access::Vector> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v4[index] = ((u1 * s0[index]) + (u3 * s1[index]));
                s2[index] = v4[index];
            }
        }, s0, s1, s2);
    }
};
KERNEL(loop_25, Launch, launch, Loop25::BLOCKS) { run_loop<Loop25>(launch); }

// rule=clean-polar
struct Loop26 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        RowInput<float, 1> s1;
        float v2[16];
        MatrixOutput<float, 2, Access::Vector> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = (s0[index] * s1[index]);
                s2[index] = v2[index];
            }
        }, s0, s1, s2);
    }
};
KERNEL(loop_26, Launch, launch, Loop26::BLOCKS) { run_loop<Loop26>(launch); }

// rule=clean-polar
struct Loop27 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        SumOutput<float, 1> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s1[index] = square(s0[index]);
            }
        }, s0, s1);
    }
};
KERNEL(loop_27, Launch, launch, Loop27::BLOCKS) { run_loop<Loop27>(launch); }

// rule=clean-polar
struct Loop28 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = true, WRITES_WEIGHTS = true;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        ProductInput<false, 0> s0(cursor);
        MatrixInput<float, 2, Access::Vector> s1;
        float v2[16];
        const float u3 = double(*context.get_elements<double>(3));
        const float u4 = context.get_constant(0);
        const float u5 = context.get_constant(1);
        GradientInput<ACCESS> s2;
        UpdateOutput<4, ACCESS> s3;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = s1[index] + 1.0f * s0[index];
                s3[index] = (fmin(fmax((v2[index] * u3), u4), u5) * heaviside(fabs(s2[index])));
            }
        }, s0, s1, s2, s3);
    }
};
KERNEL(loop_28, Launch, launch, Loop28::BLOCKS) { run_loop<Loop28>(launch); }

// rule=muon
struct Loop29 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = true, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b1001;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        GradientInput<ACCESS> s0;
        const float u1 = context.get_input(5);
        const float u2 = context.get_constant(0);
        const float u3 = context.get_constant(1);
        float v4[16];
        MatrixInput<float, 0, ACCESS> s1;
        const float u6 = (context.get_constant(2) - context.get_input(1));
        float v7[16];
        const float u8 = context.get_input(1);
        float v9[16];
        SumOutput<double, 1> s2;
        MatrixOutput<float, 2, Access::Vector> s3;
        MatrixOutput<float, 3, ACCESS> s4;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v4[index] = fmin(fmax((s0[index] * u1), u2), u3);
                v7[index] = (((v4[index] - s1[index]) * u6) + s1[index]);
                v9[index] = (((v7[index] - v4[index]) * u8) + v4[index]);
                s2[index] = square(double(v9[index]));
                s3[index] = v9[index];
                s4[index] = v7[index];
            }
        }, s0, s1, s2, s3, s4);
    }
};
KERNEL(loop_29, Launch, launch, Loop29::BLOCKS) { run_loop<Loop29>(launch); }

// rule=muon
struct Loop30 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        const double u1 = (1 / fmax(sqrt(double(*context.get_elements<double>(1))), context.get_input(3)));
        float v2[16];
        MatrixOutput<uint16_t, 2, Access::Vector> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = (double(s0[index]) * u1);
                s1[index] = v2[index];
            }
        }, s0, s1);
    }
};
KERNEL(loop_30, Launch, launch, Loop30::BLOCKS) { run_loop<Loop30>(launch); }

// rule=muon
struct Loop31 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = true;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        MatrixInput<uint16_t, 0, Access::Vector> s0;
        const float u1 = context.get_constant(0);
        UpdateOutput<1, ACCESS> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s1[index] = (s0[index] * u1);
            }
        }, s0, s1);
    }
};
KERNEL(loop_31, Launch, launch, Loop31::BLOCKS) { run_loop<Loop31>(launch); }

// rule=muon nesterov=off
struct Loop32 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = true, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b101;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        GradientInput<ACCESS> s0;
        const float u1 = context.get_input(5);
        const float u2 = context.get_constant(0);
        const float u3 = context.get_constant(1);
        float v4[16];
        MatrixInput<float, 0, ACCESS> s1;
        const float u6 = (context.get_constant(2) - context.get_input(1));
        float v7[16];
        SumOutput<double, 1> s2;
        MatrixOutput<float, 2, ACCESS> s3;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v4[index] = fmin(fmax((s0[index] * u1), u2), u3);
                v7[index] = (((v4[index] - s1[index]) * u6) + s1[index]);
                s2[index] = square(double(v7[index]));
                s3[index] = v7[index];
            }
        }, s0, s1, s2, s3);
    }
};
KERNEL(loop_32, Launch, launch, Loop32::BLOCKS) { run_loop<Loop32>(launch); }

// rule=muon nesterov=off
struct Loop33 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b1;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<4, LoopContext> cursor(context);
        MatrixInput<float, 0, ACCESS> s0;
        const double u1 = (1 / fmax(sqrt(double(*context.get_elements<double>(1))), context.get_input(3)));
        float v2[16];
        MatrixOutput<uint16_t, 2, Access::Vector> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = (double(s0[index]) * u1);
                s1[index] = v2[index];
            }
        }, s0, s1);
    }
};
KERNEL(loop_33, Launch, launch, Loop33::BLOCKS) { run_loop<Loop33>(launch); }

// rule=muon momentum_bits=8
struct Loop34 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = true, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        GradientInput<ACCESS> s0;
        const float u1 = context.get_input(5);
        const float u2 = context.get_constant(0);
        const float u3 = context.get_constant(1);
        float v4[16];
        CodesInput<0> s1(context, context.get_constant(2));
        ColumnInput<float, 1> s2(cursor);
        RowInput<float, 2> s3;
        float v8[16];
        const float u9 = (context.get_constant(3) - context.get_input(1));
        float v10[16];
        RowSumsOutput<double, 3> s4;
        MatrixOutput<float, 4, Access::Vector> s5;
        MatrixOutput<float, 5, Access::Vector> s6;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v4[index] = fmin(fmax((s0[index] * u1), u2), u3);
                v8[index] = ((s1[index] * s2[index]) * s3[index]);
                v10[index] = (((v4[index] - v8[index]) * u9) + v8[index]);
                s4[index] = square(double(v10[index]));
                s5[index] = v4[index];
                s6[index] = v10[index];
            }
        }, s0, s1, s2, s3, s4, s5, s6);
    }
};
KERNEL(loop_34, Launch, launch, Loop34::BLOCKS) { run_loop<Loop34>(launch); }

// rule=muon momentum_bits=8
struct Loop35 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        RowInput<float, 1> s1;
        ColumnInput<float, 2> s2(cursor);
        CodesOutput<3> s3(context, context.get_constant(0));
        MatrixInput<float, 4, Access::Vector> s4;
        const float u5 = context.get_input(1);
        float v6[16];
        SumOutput<double, 5> s5;
        MatrixOutput<float, 6, Access::Vector> s6;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s3[index] = ((s0[index] * s1[index]) * s2[index]);
                v6[index] = (((s0[index] - s4[index]) * u5) + s4[index]);
                s5[index] = square(double(v6[index]));
                s6[index] = v6[index];
            }
        }, s0, s1, s2, s3, s4, s5, s6);
    }
};
KERNEL(loop_35, Launch, launch, Loop35::BLOCKS) { run_loop<Loop35>(launch); }

// rule=muon
struct Loop36 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        const double u1 = (1 / fmax(sqrt(double(*context.get_elements<double>(1))), context.get_input(3)));
        float v2[16];
        MatrixOutput<float, 2, Access::Vector> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = (double(s0[index]) * u1);
                s1[index] = v2[index];
            }
        }, s0, s1);
    }
};
KERNEL(loop_36, Launch, launch, Loop36::BLOCKS) { run_loop<Loop36>(launch); }

// rule=muon
struct Loop37 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = true;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        const float u1 = context.get_constant(0);
        UpdateOutput<1, ACCESS> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s1[index] = (s0[index] * u1);
            }
        }, s0, s1);
    }
};
KERNEL(loop_37, Launch, launch, Loop37::BLOCKS) { run_loop<Loop37>(launch); }

// rule=soap
struct Loop38 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = true, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        GradientInput<ACCESS> s0;
        const float u1 = context.get_input(5);
        const float u2 = double(*context.get_elements<double>(0));
        const float u3 = context.get_constant(0);
        const float u4 = context.get_constant(1);
        float v5[16];
        MatrixOutput<float, 1, Access::Vector> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v5[index] = fmin(fmax(((s0[index] * u1) * u2), u3), u4);
                s1[index] = v5[index];
            }
        }, s0, s1);
    }
};
KERNEL(loop_38, Launch, launch, Loop38::BLOCKS) { run_loop<Loop38>(launch); }

// rule=soap
struct Loop39 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b11110;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        MatrixInput<float, 1, ACCESS> s1;
        const float u2 = (context.get_constant(0) - context.get_input(1));
        float v3[16];
        const float u4 = context.get_constant(1);
        const float u5 = context.get_constant(2);
        MatrixInput<float, 2, ACCESS> s2;
        const float u7 = (context.get_constant(3) - context.get_input(2));
        float v8[16];
        const float u9 = context.get_input(3);
        float v10[16];
        MatrixOutput<float, 3, ACCESS> s3;
        MatrixOutput<float, 4, ACCESS> s4;
        MatrixOutput<float, 5, Access::Vector> s5;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v3[index] = (((s0[index] - s1[index]) * u2) + s1[index]);
                v8[index] = (((square(fmin(fmax(s0[index], u4), u5)) - s2[index]) * u7) + s2[index]);
                v10[index] = (v3[index] / (sqrt(v8[index]) + u9));
                s3[index] = v3[index];
                s4[index] = v8[index];
                s5[index] = v10[index];
            }
        }, s0, s1, s2, s3, s4, s5);
    }
};
KERNEL(loop_39, Launch, launch, Loop39::BLOCKS) { run_loop<Loop39>(launch); }

// rule=soap
struct Loop40 {
    static constexpr int BLOCKS = 2;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = true;
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        const float u1 = double(*context.get_elements<double>(1));
        UpdateOutput<2, ACCESS> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s1[index] = (s0[index] * u1);
            }
        }, s0, s1);
    }
};
KERNEL(loop_40, Launch, launch, Loop40::BLOCKS) { run_loop<Loop40>(launch); }

// rule=soap
struct Loop41 {
    static constexpr int BLOCKS = 3;
    static constexpr bool READS_GRADIENT = false, WRITES_WEIGHTS = false;
    static constexpr uint32_t STATE_MATRICES = 0b110;

    template <Access ACCESS> static void run(const LoopContext &context) {
        Cursor<16, LoopContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        MatrixInput<float, 1, ACCESS> s1;
        const float u2 = (context.get_constant(0) - context.get_input(2));
        float v3[16];
        MatrixOutput<float, 2, ACCESS> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v3[index] = (((s0[index] - s1[index]) * u2) + s1[index]);
                s2[index] = v3[index];
            }
        }, s0, s1, s2);
    }
};
KERNEL(loop_41, Launch, launch, Loop41::BLOCKS) { run_loop<Loop41>(launch); }
