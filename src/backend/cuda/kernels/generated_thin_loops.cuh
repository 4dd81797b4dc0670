// scripts/build-ptx generates this file from the rules: see ../lower/loops.

#include "thin_loop.cuh"

// rule=clean
struct ThinLoop0 {
    static constexpr uint32_t STATE_MATRICES = 0b100;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        ThinProductInput<decltype(s0), 1, 0> s1(cursor, s0);
        float v2[16];
        MatrixOutput<float, 2, ACCESS> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = s1[index];
                s2[index] = v2[index];
            }
        }, s0, s1, s2);
    }
};

// rule=clean
struct ThinLoop1 {
    static constexpr uint32_t STATE_MATRICES = 0b10000100;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        const float u1 = double(*context.get_elements<double>(1));
        float v2[16];
        MatrixInput<float, 2, ACCESS> s1;
        SumOutput<float, 3> s2;
        const float u5 = double(*context.get_elements<double>(4));
        float v6[16];
        SumOutput<float, 5> s3;
        MatrixOutput<float, 6, Access::Vector> s4;
        MatrixOutput<float, 7, ACCESS> s5;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = (s0[index] * u1);
                s2[index] = (v2[index] * s1[index]);
                v6[index] = (((v2[index] - s1[index]) * u5) + s1[index]);
                s3[index] = square(v6[index]);
                s4[index] = v2[index];
                s5[index] = v6[index];
            }
        }, s0, s1, s2, s3, s4, s5);
    }
};

// rule=clean
struct ThinLoop2 {
    static constexpr uint32_t STATE_MATRICES = 0b10000001;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, ACCESS> s0;
        ThinProductInput<decltype(s0), 1, 0> s1(cursor, s0);
        MatrixInput<float, 2, Access::Vector> s2;
        float v3[16];
        float v4[16];
        double v5[16];
        ColumnSumsOutput<float, 3> s3;
        const double u7 = (1 / context.get_constant(0));
        RowInput<float, 4> s4;
        const double u9 = double(*context.get_elements<double>(5));
        float v10[16];
        const float u11 = square(context.get_input(8));
        float v12[16];
        const float u13 = context.get_constant(1);
        float v14[16];
        ThinProductInput<decltype(s0), 6, 1> s5(cursor, s0);
        MatrixInput<float, 7, ACCESS> s6;
        float v17[16];
        float v18[16];
        ColumnSumsOutput<float, 8> s7;
        SumOutput<float, 9> s8;
        MatrixOutput<float, 10, Access::Vector> s9;
        RowOutput<float, 11> s10;
        RowOutput<float, 12> s11;
        MatrixOutput<float, 13, Access::Vector> s12;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v3[index] = s2[index] + -1.0f * s1[index];
                v4[index] = square(v3[index]);
            }
            sum_rows(cursor, v4);
            UNROLLED(index, 16) {
                v5[index] = v4[index];
                s3[index] = square(v3[index]);
                v10[index] = ((((double(v5[index]) * u7) - double(s4[index])) * u9) + double(s4[index]));
                v12[index] = sqrt((v10[index] + u11));
                v14[index] = (u13 / v12[index]);
                v17[index] = s6[index] + -1.0f * s5[index];
                v18[index] = (v17[index] * v14[index]);
                s7[index] = square(v18[index]);
                s8[index] = keep_first_column(cursor, index, v10[index]);
                s9[index] = v3[index];
                s10[index] = v10[index];
                s11[index] = v12[index];
                s12[index] = v18[index];
            }
        }, s0, s1, s2, s3, s4, s5, s6, s7, s8, s9, s10, s11, s12);
    }
};

// rule=clean
struct ThinLoop3 {
    static constexpr uint32_t STATE_MATRICES = 0b10000001;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, ACCESS> s0;
        ThinProductInput<decltype(s0), 1, 0> s1(cursor, s0);
        MatrixInput<float, 2, Access::Vector> s2;
        float v3[16];
        float v4[16];
        double v5[16];
        ColumnSumsOutput<float, 3> s3;
        const double u7 = (1 / context.get_constant(0));
        RowInput<float, 4> s4;
        const double u9 = double(*context.get_elements<double>(5));
        float v10[16];
        const float u11 = square(context.get_input(8));
        float v12[16];
        const float u13 = context.get_constant(1);
        float v14[16];
        ThinProductInput<decltype(s0), 6, 1> s5(cursor, s0);
        MatrixInput<float, 7, ACCESS> s6;
        float v17[16];
        float v18[16];
        ColumnSumsOutput<float, 8> s7;
        MatrixOutput<float, 9, Access::Vector> s8;
        RowOutput<float, 10> s9;
        RowOutput<float, 11> s10;
        MatrixOutput<float, 12, Access::Vector> s11;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v3[index] = s2[index] + -1.0f * s1[index];
                v4[index] = square(v3[index]);
            }
            sum_rows(cursor, v4);
            UNROLLED(index, 16) {
                v5[index] = v4[index];
                s3[index] = square(v3[index]);
                v10[index] = ((((double(v5[index]) * u7) - double(s4[index])) * u9) + double(s4[index]));
                v12[index] = sqrt((v10[index] + u11));
                v14[index] = (u13 / v12[index]);
                v17[index] = s6[index] + -1.0f * s5[index];
                v18[index] = (v17[index] * v14[index]);
                s7[index] = square(v18[index]);
                s8[index] = v3[index];
                s9[index] = v10[index];
                s10[index] = v12[index];
                s11[index] = v18[index];
            }
        }, s0, s1, s2, s3, s4, s5, s6, s7, s8, s9, s10, s11);
    }
};

// rule=clean
struct ThinLoop4 {
    static constexpr uint32_t STATE_MATRICES = 0b100000;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        ColumnInput<float, 1> s1(cursor);
        RowInput<float, 2> s2;
        MatrixInput<float, 3, Access::Vector> s3;
        const float u4 = double(*context.get_elements<double>(4));
        float v5[16];
        MatrixInput<float, 5, ACCESS> s4;
        ThinProductInput<decltype(s4), 6, 0> s5(cursor, s4);
        float v8[16];
        MatrixOutput<float, 7, Access::Vector> s6;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v5[index] = ((s0[index] * (s1[index] + s2[index])) - (s3[index] * u4));
                v8[index] = v5[index] + 1.0f * s5[index];
                s6[index] = v8[index];
            }
        }, s0, s1, s2, s3, s4, s5, s6);
    }
};

// rule=clean
struct ThinLoop5 {
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        ColumnInput<float, 1> s1(cursor);
        RowInput<float, 2> s2;
        MatrixInput<float, 3, Access::Vector> s3;
        const float u4 = double(*context.get_elements<double>(4));
        float v5[16];
        MatrixOutput<float, 5, Access::Vector> s4;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v5[index] = ((s0[index] * (s1[index] + s2[index])) - (s3[index] * u4));
                s4[index] = v5[index];
            }
        }, s0, s1, s2, s3, s4);
    }
};

// rule=clean
struct ThinLoop6 {
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        ThinProductInput<decltype(s0), 1, 0> s1(cursor, s0);
        float v2[16];
        MatrixOutput<float, 2, Access::Vector> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = s1[index];
                s2[index] = v2[index];
            }
        }, s0, s1, s2);
    }
};

// rule=clean
struct ThinLoop7 {
    static constexpr uint32_t STATE_MATRICES = 0b100;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        ThinProductInput<decltype(s0), 1, 0> s1(cursor, s0);
        float v2[16];
        float v3[16];
        MatrixOutput<float, 2, ACCESS> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = s1[index];
                v3[index] = flush(v2[index]);
                s2[index] = v3[index];
            }
        }, s0, s1, s2);
    }
};

// rule=clean
struct ThinLoop8 {
    static constexpr uint32_t STATE_MATRICES = 0b101;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, ACCESS> s0;
        ThinProductInput<decltype(s0), 1, 0> s1(cursor, s0);
        float v2[16];
        float v3[16];
        MatrixOutput<float, 2, ACCESS> s2;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = s1[index];
                v3[index] = flush(v2[index]);
                s2[index] = v3[index];
            }
        }, s0, s1, s2);
    }
};

// rule=clean
struct ThinLoop9 {
    static constexpr uint32_t STATE_MATRICES = 0b100000100;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        const float u1 = double(*context.get_elements<double>(1));
        float v2[16];
        MatrixInput<float, 2, ACCESS> s1;
        SumOutput<float, 3> s2;
        const float u5 = double(*context.get_elements<double>(4));
        float v6[16];
        SumOutput<float, 5> s3;
        SumOutput<float, 6> s4;
        MatrixOutput<float, 7, Access::Vector> s5;
        MatrixOutput<float, 8, ACCESS> s6;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = (s0[index] * u1);
                s2[index] = (v2[index] * s1[index]);
                v6[index] = (((v2[index] - s1[index]) * u5) + s1[index]);
                s3[index] = square(v6[index]);
                s4[index] = (v2[index] * v6[index]);
                s5[index] = v2[index];
                s6[index] = v6[index];
            }
        }, s0, s1, s2, s3, s4, s5, s6);
    }
};

// rule=clean
struct ThinLoop10 {
    static constexpr uint32_t STATE_MATRICES = 0b10100000;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        ColumnInput<float, 1> s1(cursor);
        RowInput<float, 2> s2;
        MatrixInput<float, 3, Access::Vector> s3;
        const float u4 = double(*context.get_elements<double>(4));
        MatrixInput<float, 5, ACCESS> s4;
        const float u6 = double(*context.get_elements<double>(6));
        float v7[16];
        MatrixInput<float, 7, ACCESS> s5;
        ThinProductInput<decltype(s5), 8, 0> s6(cursor, s5);
        float v10[16];
        MatrixOutput<float, 9, Access::Vector> s7;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v7[index] = (((s0[index] * (s1[index] + s2[index])) - (s3[index] * u4)) + (s4[index] * u6));
                v10[index] = v7[index] + 1.0f * s6[index];
                s7[index] = v10[index];
            }
        }, s0, s1, s2, s3, s4, s5, s6, s7);
    }
};

// rule=clean-polar
struct ThinLoop11 {
    static constexpr uint32_t STATE_MATRICES = 0b1;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, ACCESS> s0;
        SumOutput<float, 1> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s1[index] = square(s0[index]);
            }
        }, s0, s1);
    }
};

// rule=clean-polar
struct ThinLoop12 {
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        ColumnSumsOutput<float, 1> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s1[index] = square(s0[index]);
            }
        }, s0, s1);
    }
};

// rule=clean-polar
struct ThinLoop13 {
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        ColumnInput<float, 1> s1(cursor);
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

// rule=clean-polar
struct ThinLoop14 {
    static constexpr uint32_t STATE_MATRICES = 0b10;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        float v1[16];
        MatrixOutput<float, 1, ACCESS> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v1[index] = flush(s0[index]);
                s1[index] = v1[index];
            }
        }, s0, s1);
    }
};

// rule=clean-polar
struct ThinLoop15 {
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        SumOutput<float, 1> s1;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                s1[index] = square(s0[index]);
            }
        }, s0, s1);
    }
};

// rule=clean-polar
struct ThinLoop16 {
    static constexpr uint32_t STATE_MATRICES = 0b0;

    template <Access ACCESS> static void run(const ThinContext &context) {
        Cursor<16, ThinContext> cursor(context);
        MatrixInput<float, 0, Access::Vector> s0;
        ThinProductInput<decltype(s0), 1, 0> s1(cursor, s0);
        float v2[16];
        SumOutput<float, 2> s2;
        const float u4 = double(*context.get_elements<double>(3));
        float v5[16];
        MatrixOutput<float, 4, Access::Vector> s3;
        run_tile(cursor, [&] {
            UNROLLED(index, 16) {
                v2[index] = s1[index];
                s2[index] = square(v2[index]);
                v5[index] = (v2[index] / u4);
                s3[index] = v5[index];
            }
        }, s0, s1, s2, s3);
    }
};

inline void dispatch_thin_loop(const Instruction &instruction, Range range) {
    switch (instruction.depth) {
    case 0: return run_thin_loop<ThinLoop0>(instruction, range);
    case 1: return run_thin_loop<ThinLoop1>(instruction, range);
    case 2: return run_thin_loop<ThinLoop2>(instruction, range);
    case 3: return run_thin_loop<ThinLoop3>(instruction, range);
    case 4: return run_thin_loop<ThinLoop4>(instruction, range);
    case 5: return run_thin_loop<ThinLoop5>(instruction, range);
    case 6: return run_thin_loop<ThinLoop6>(instruction, range);
    case 7: return run_thin_loop<ThinLoop7>(instruction, range);
    case 8: return run_thin_loop<ThinLoop8>(instruction, range);
    case 9: return run_thin_loop<ThinLoop9>(instruction, range);
    case 10: return run_thin_loop<ThinLoop10>(instruction, range);
    case 11: return run_thin_loop<ThinLoop11>(instruction, range);
    case 12: return run_thin_loop<ThinLoop12>(instruction, range);
    case 13: return run_thin_loop<ThinLoop13>(instruction, range);
    case 14: return run_thin_loop<ThinLoop14>(instruction, range);
    case 15: return run_thin_loop<ThinLoop15>(instruction, range);
    case 16: return run_thin_loop<ThinLoop16>(instruction, range);
    }
}
