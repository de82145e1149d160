"""Each kind of notation, with answers that are right and near misses that are not."""

# ruff: noqa: E501, RUF001

import pytest

from xdapo.types import Problem

# A line is `gold :: right answers :: wrong answers`, with `;;` between answers.
CASES = {
    "exact numbers": r"""
        2^{-70} :: \frac{1}{2^{70}} ;; 2^(-70) :: 2^{-71} ;; 0 ;; 2^{-70} + 10^{-90}
        \frac{1}{3} :: \frac13 ;; 0.\overline{3} ;; 2/6 :: 0.33 ;; 0.333333333 ;; 0.\overline{34}
        \frac{1}{6} :: 0.1\overline{6} :: 0.\overline{16}
        10^{20} :: 1e20 ;; 10^20 ;; 1 × 10²⁰ :: \sqrt{10^{40} + 1} ;; 10^{20} + 1
        3\sqrt{2} :: √18 ;; 3 sqrt(2) ;; \frac6{\sqrt2} :: 4.242641 ;; 2\sqrt{3}
        1 :: \sin^2 1 + \cos^2 1 ;; 0! :: \tanh(900) ;; \frac{0}{0}
        6 :: 2(3) ;; (2)(3) ;; 3! ;; 1\binom{4}{2} :: 2 3 ;; 2(4) ;; 6' ;; 6 + x
        2\frac{3}{4} :: 2.75 ;; 2 3/4 ;; 2¾ ;; 11/4 :: \frac{3}{2} ;; 23/4
        \frac{3}{2} :: 1\frac12 \text{ or } 1.5 ;; \\frac{3}{2} :: 1.5 \text{ or } 2.5 ;; 1.5, 1.5
        -2\frac{3}{4} :: -2.75 :: -1.25
        \frac{1}{2} :: \sin 30^\circ ;; \log_4 2 :: \sin 30
        4 - 3i :: -3i + 4 ;; \frac{25}{4 + 3i} ;; 4 - 3\mathrm{i} :: 4 + 3i ;; 1
        -3 :: \sqrt[3]{-27} ;; -\sqrt[3]{27} ;; `-3` :: \sqrt{-9} ;; -3^T
        500 :: \frac{1,500}{3} ;; \approx 500 :: \frac{1,5}{3} ;; 500...
        2\pi :: 2 pi ;; π·2 :: 2 ;; 6.283185
        \infty :: +\infty ;; infinity ;; ∞ :: -\infty ;; 1/0
        12,\!500 :: 12500 ;; 12\,500 ;; x = 12,500 ;; 12,500 \text{ km} :: 12.5 ;; (12,500)
    """,
    "thousands": r"""
        1,000 :: 1000 ;; 10^3 ;; x = 1,000 :: 1 \text{ or } 0 ;; 0,1 ;; 1, 0
        58,500 :: 58500 \text{ m} :: 500 \text{ or } 58 ;; 58, 500 ;; 500,58
        10,\!080 :: 2 \cdot 7! :: 80} or \boxed{10
        \$32,\!348 :: 32,348 dollars :: \{32, 348\} ;; (32, 348)
        x = 1,200 \text{ m} :: 1200 :: 1, 200
        1,500, 2,500 :: 2500, 1500 :: 1, 500, 2, 500
        (1,000, 5) :: (1000, 5) :: (1, 0, 5)
        1, 0 :: 0,1 :: 1,000
        5 :: 5 \text{ cm} :: 5,005 \text{ cm}
        (2,100) :: (2, 100) :: 2100
    """,
    "decimal golds": r"""
        0.583 :: 583/1000 :: 7/12 ;; \frac{7}{12} ;; 0.5833 ;; 0.58
        2.236 :: 2.2360 :: \sqrt{5}
        1.44 :: 36/25 ;; 1.2^2 :: 13/9 ;; 1\frac{4}{9} ;; 13:9
        2.56 :: \frac{64}{25} :: 23/9
        0.216 :: 0.6^3 :: 8/37
        1.01 :: 101\% :: 1007/1000
        19.99 :: \$19.99 :: 19994/1000
        \sqrt{5} :: \sqrt5 \approx 2.236 :: 2.236
    """,
    "units": r"""
        18 :: 18 eggs ;; 18 \text{ m}^2 ;; 18cm ;; 18th ;; €18 ;; 18 miles per hour :: 18 m
        18 :: 18^{\text{th}} ;; 18 个 ;; 18 (pens) :: 18 (x) ;; 18 million ;; 18 or more ;; 18 squared ;; 18 tenths ;; 18万
        18 :: The total is 18 dollars :: 18 is wrong ;; 18ab ;; 18 abcd ;; 18 \text{ or nineteen}
        18 :: \text{18 apples} :: not 18 ;; at least 18 ;; 18 \text{ and a half} ;; It is not 18
        9 \text{ cm}^2 :: 9 ;; 9 \mbox{ square centimeters} ;; 9 cm² :: 9 \text{ cm} ;; 9 \text{ m}^2
        60 \text{ km/h} :: 60 kilometers per hour :: 60 \text{ m/s} ;; 60 km
        8\pi \, \mathrm{m} :: 8\pi ;; 8\pi \text{ meters} :: 8 ;; 8 \text{ m}
        6t :: t \cdot 6 :: 6 ;; 6s
        1101_2 :: 1101_{2} ;; 1101 :: 1101_3 ;; 1011_2
        1101 :: 1101.0 :: 1101_2
    """,
    "units of science": r"""
        4.7 :: 4.7\ \mu\text{m} ;; 4.7 µm ;; 4.7 μm ;; 4.7\,\mu m ;; 4.7 \mathrm{\mu m} ;; 4.7\text{ µs} :: 4.7\mu ;; 4.7 μ
        4.7 :: 4.7 Å ;; 4.7\,\text{\AA} ;; 4.7\ \AA ;; 4.7 \mathring{A} ;; 4.7\,\mathring{\mathrm{A}} ;; 4.7 nm :: 47 Å
        4.7 :: 4.7\,\Omega ;; 4.7 \text{ k}\Omega ;; 4.7 Ω ;; 4.7 eV ;; 4.7\ \mu\mathrm{F} ;; 4.7 kHz :: 4.7 \omega
        5 \mu\text{m} :: 5 ;; 5 µm ;; 5 microns ;; 5 \text{ micrometres} :: 5 \text{ m} ;; 5 mm ;; 5 Å
        1.5 Å :: 1.5 ;; 1.5 \text{ angstroms} ;; 1.5 \AA :: 1.5 nm
        3.2e21 :: 3.2 \times 10^{21}\,\mathrm{erg}\,\mathrm{s}^{-1} :: 3.2 \times 10^{20}\,\mathrm{erg}
        9.8 \text{ m/s}^2 :: 9.8\,\mathrm{m}\,\mathrm{s}^{-2} ;; 9.8 \text{m} \cdot \text{s}^{-2} ;; 9.8 \mathrm{m\,s^{-2}} :: 9.8 \mathrm{m}\,\mathrm{s}^{-1}
        2 \mu m g :: 2mg\mu :: 2
        2mn :: 2nm :: 2
    """,
    "named quantities": r"""
        |PQ| = 6 :: 6 ;; PQ = 6 ;; \left|PQ\right| = \sqrt{36} ;; \lvert PQ \rvert = 6 :: |AB| = 6 ;; 7
        6 :: |PQ|=6 ;; |\vec{a} + \vec{b}| = 6 ;; [ABC] = 6 ;; S_{\triangle ABC} = 6 \text{ cm}^2 :: |x| = 6 ;; |PQ| = 7 ;; 2|PQ| = 6
        6 :: |\overrightarrow{AB}| = 6 ;; \vec{a} \cdot \vec{b} = 6 ;; m\angle A = 6^\circ ;; |z| = 6 :: |PQ|^2 = 6
        \frac{AM}{MB} = \frac{2}{\sqrt{7}} :: \frac{2\sqrt7}{7} ;; AM : MB = 2 : \sqrt7 :: \frac{MB}{AM} = \frac{2}{\sqrt7}
        \sin\theta = \frac{3}{5} :: 0.6 :: \cos\theta = 0.6
        P(A|B) = 0.25 :: \frac14 :: 0.5
        |x| = 6 :: 6 = |x| :: 6
        x + y = 6 :: y = 6 - x :: 6
        x_{1}=3, x_{2}=-8 :: x_1=-8, x_2=3 ;; x = -8 \text{ or } x = 3 :: x_1 = 8, x_2 = 3 ;; y_1 = 3, y_2 = -8
        a_1 = 3, a_2 = 5 :: a_2 = 5, a_1 = 3 :: a_1 = 5, a_2 = 3
    """,
    "signs": r"""
        x != 8 :: x \neq 8 ;; x!=8 ;; x \not= 8 ;; x ≠ 8 :: x = 8 ;; 8 ;; x != 9
        120 :: 5!=120 ;; 5! = 120 :: x != 120
        x^{\prime}+3x=0 :: x'+3x=0 ;; x^\prime + 3x = 0 ;; x′+3x=0 :: x''+3x=0 ;; x+3x=0
        y'' = y :: y^{\prime\prime} = y :: y' = y
    """,
    "options with their text": r"""
        E :: E: \text{the third gene} ;; \text{E) The third gene is lost} ;; \text{(E) one, two or three} :: \text{E: one gene, or D: two genes} ;; D: \text{the third gene}
        B :: \text{B) Vitamin A} ;; \text{B. A gene is not lost} ;; \text{(B) Both A and C} ;; \text{B - the heart} ;; \text{B (the heart)} ;; [B] :: B: C ;; B - 1 ;; B(x)
        B :: \text{B: vitamins A, D and K} ;; \text{B) f(x) is even} ;; \text{B: half} :: \text{B) heart C) lung} ;; \text{B: heart or C} ;; \text{B: heart, C} ;; \text{(B) is wrong} ;; \text{(B) or (C)} ;; (B), (C) ;; (B) 14 \text{ or } 15
        H :: H: \text{none of these} :: \text{H: none, maybe J}
        \text{C: the lung} :: C ;; \text{(C) the lung} ;; \text{the lung} :: D ;; \text{C: the heart}
        BD :: B, D ;; D, B ;; \text{B and D} ;; (B), (D) ;; B D :: B ;; B, C, D ;; \text{B or D} ;; DB
        B C D :: B, C, D ;; BCD :: B, C
        A, C :: AC :: ABC
        ABCD :: A, B, C, D :: B, A, C, D
        CAB :: C, A, B :: A, B, C
    """,
    "degrees and percent": r"""
        30^\circ :: 30 ;; 30° ;; 30 degrees ;; \frac{\pi}{6} :: 30 \text{ rad} ;; 30\pi ;; 30\%
        \frac{\pi}{4} :: 45^{\circ} :: 45 ;; 90^\circ
        20^\circ\text{C} :: 20 ;; 20°C ;; 20 degrees Celsius :: 20°F
        35\% :: 35 ;; 0.35 ;; \frac{7}{20} ;; 35 percent :: 0.35\% ;; 3.5
        0.35 :: 35\% :: 0.35\%
    """,
    "names": r"""
        7 :: x = 7 ;; m + n = 7 ;; 3 + 4 = 7 ;; x = 14/2 = 7 ;; \angle ABC = 7^\circ :: 9 = 7
        7 :: a_{10} = 7 ;; \text{Area}: 7 :: 2x = 7 ;; x^2 = 7 ;; x = 3 = 7 ;; x > 7 ;; x \ne 7
        x = 7 :: 7 ;; x=\sqrt{49} :: y = 7 ;; 2x = 14 ;; x - 7 = 0 ;; x + y = 7
        g(t) = 3t - 1 :: g(x) = -1 + 3x ;; 3t - 1 ;; y = 3t - 1 :: h(t) = 3t - 1 ;; g(x) = 3t - 1
        f(x) = x + c :: f(x) = C + x ;; f(x) = x + c \text{ for some constant } c :: f(x) = x
        f(x) = 2x :: f(x) = 2x, \forall x \in \mathbb{R} :: f(x) = 2x \text{ for } x > 0
        k\pi, k \in \mathbb{Z} :: \pi k \text{ where } k \text{ is an integer} :: k\pi, k \in \mathbb{N}
    """,
    "expressions": r"""
        x^2 + x :: x(x + 1) ;; x\left(1 + x\right) :: x^2 + 1 ;; y^2 + y ;; x^2 + x + 10^{-30}
        d k + 1 :: 1 + kd :: k + 1
        n(n + 1)^2 :: n^3 + 2n^2 + n :: n^2(n + 1)^2
        R + r :: r + R :: 2r ;; 2R
        |x - 90| :: |90 - x| ;; \sqrt{(x - 90)^2} :: 90 - x ;; x - 90
        \sin 2x :: 2 \sin x \cos x ;; 2sin(x)cos(x) :: 2 \sin x
        \ln|x| + C :: c + \ln\left|x\right| :: \ln x + C ;; \ln|x|
        \lfloor n/2 \rfloor :: \left\lfloor \frac{n}{2} \right\rfloor :: \lfloor n/2 + 0.0001 \rfloor
        f(2) + 1 :: 1 + f(2) :: 2f + 1 ;; 1 + f(3)
        55 :: 5 \cdot 11 :: \sum_{k=1}^{10} k ;; \int_0^{55} 1 dx ;; \gcd(110, 165) ;; \max(55, 1) ;; 1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1
    """,
    "products of letters": r"""
        rR :: Rr ;; R \cdot r :: RR ;; rr
        Rr :: rR :: rr
        mn :: nm ;; n m :: MN ;; mm
        xy :: yx :: xY
        abc :: cba :: ABC ;; abb
        x=mn :: nm :: y = nm
        2 Mgh :: 2ghM :: 2 mgh
        \text{no} :: No ;; NO :: on
        \text{odd} :: Odd ;; ODD :: dod
        cat :: Cat :: act
    """,
    "equations": r"""
        y = 4x - 1 :: 4x - y = 1 ;; 8x - 2y - 2 = 0 ;; 4x - 1 :: y = 4x + 1 ;; y > 4x - 1 ;; 0 = 0
        x^2 + y^2 = 9 :: \frac{x^2}{9} + \frac{y^2}{9} = 1 :: 9 ;; x^2 + y^2 = 3 ;; x^2 + y^2
        y - 2 = x^2 :: x^2 + 2 :: x^2 ;; x^2 - 2
        \frac{3}{4} = 0.75 :: 3/4 :: 0.7
        a + b > 2c :: 2c < b + a ;; c < \frac{a + b}{2} :: a + b < 2c ;; a + b \ge 2c
        p < q < r < s :: s > r > q > p :: p < r < q < s
    """,
    "lists and sets": r"""
        2, 3, 5 :: 5, 2, 3 ;; \{3, 2, 5\} ;; 2, 3, and 5 ;; x = 2 \text{ or } x = 3 \text{ or } x = 5 :: 2, 3
        2, 3, 5 :: 2; 3; 5 ;; n \in \{2, 3, 5\} :: 2, 3, 5, 7 ;; 2, 3, 3 ;; (5, 3, 2) ;; 235 ;; 2, 3, 5, ... ;; 2, 3, , 5
        \{4, 9\} :: 9, 4 :: (4, 9) ;; [4, 9] ;; \{\{4, 9\}\} ;; 4
        \{1, 2\}, \{3, 4\} :: \{4, 3\}, \{2, 1\} :: \{1, 3\}, \{2, 4\} ;; 1, 2, 3, 4
        5 \pm \sqrt{3} :: 5 - \sqrt3, 5 + \sqrt3 ;; x = 5 ± √3 :: 5 + \sqrt{3} ;; \pm 5 + \sqrt{3}
        (\pm 2, 0) :: (2, 0), (-2, 0) :: (2, 0) ;; (0, \pm 2)
        (1, -1), (-1, 1) :: (\pm 1, \mp 1) :: (\pm 1, \pm 1)
        x_1 = 4, x_2 = 9 :: 9, 4 :: 4, 4
        \emptyset :: \varnothing ;; \text{no solution} :: 0 ;; \{0\}
        300, 400 :: 400,300 :: 300400
        3 \text{ cats}, 8 \text{ dogs} :: 3, 8 ;; 8 dogs and 3 cats :: 8, 3 ;; 8 cats and 3 dogs
    """,
    "tuples": r"""
        (4, 1) :: \left(4,\, 1\right) ;; x = 4, y = 1 ;; y = 1, x = 4 ;; (x, y) = (4, 1) ;; 4, 1 :: (1, 4)
        (4, 1) :: \langle 4, 1 \rangle :: x = 1, y = 4 ;; \{4, 1\} ;; (4, 1, 0) ;; x = 4 \text{ or } x = 1
        p = 2, q = 6 :: q = 6, p = 2 ;; 2, 6 ;; (2, 6) ;; (q, p) = (6, 2) :: 6, 2 ;; p = 6, q = 2 ;; (6, 2)
        (1, 5), (2, 7) :: (2, 7) and (1, 5) ;; x = 2, y = 7 \text{ or } x = 1, y = 5 ;; 1, 5; 2, 7 :: (1, 7), (2, 5)
        x = 1, y = 5; x = 2, y = 7 :: (2, 7), (1, 5) :: x = 1, y = 7; x = 2, y = 5
        x = 3, y = 8 :: \begin{cases} x = 3 \\ y = 8 \end{cases} :: \begin{cases} x = 8 \\ y = 3 \end{cases}
    """,
    "intervals and inequalities": r"""
        (2, 6] :: 2 < x \le 6 ;; 6 ≥ t > 2 ;; x \in (2, 6] ;; \{x \mid 2 < x \leq 6\} :: [2, 6] ;; (2, 6)
        (2, 6) :: x > 2 \text{ and } x < 6 :: x > 2 \text{ or } x < 6 ;; 2, 6 ;; x > 2 \text{ and } y < 6
        2 < x < 6 :: (2, 6) :: 2 < y < 6 ;; x = 2, y = 6 ;; 2 \le x < 6
        m \geqslant 3 :: [3, +∞) ;; 3 <= m :: m > 3 ;; m \le 3 ;; 3 ;; 2m \ge 6
        (-\infty, 0) \cup [5, \infty) :: x \ge 5 \text{ or } x < 0 ;; [5, ∞) ∪ (-∞, 0) :: x < 0 ;; (0, 5]
        \{0\} \cup (1, 4) :: 1 < k < 4 \text{ or } k = 0 :: (1, 4) ;; \{0\} \cap (1, 4)
        x \neq 3 :: (-\infty, 3) \cup (3, \infty) ;; \mathbb{R} \setminus \{3\} :: x = 3 ;; 3 ;; x \ne 4
        \mathbb{R} :: (-\infty, \infty) ;; \text{all real numbers} :: \mathbb{Z} ;; (0, \infty)
        x > 0 :: x > 0, x \in \mathbb{R} :: x > 0, x \in \mathbb{Z}
    """,
    "matrices": r"""
        \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} :: \begin{bmatrix}1&2\\3&2^2\end{bmatrix} ;; [[1, 2], [3, 4]] :: \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix} ;; (1, 2, 3, 4)
        \begin{pmatrix} 1/2 \\ 3 \end{pmatrix} :: (0.5, 3) ;; \frac12 \begin{pmatrix} 1 \\ 6 \end{pmatrix} :: (3, 0.5) ;; \begin{pmatrix} 1/2 & 3 \end{pmatrix} ;; (0.5, 3]
    """,
    "ratios and times": r"""
        3:4 :: 3 : 4 ;; \frac{3}{4} ;; 6:8 :: 4:3 ;; 3, 4
        12:30 :: 12 : 30 ;; 12:30 \text{ p.m.} :: 0.4 ;; 2:5 ;; 24:60
        4:30 :: 04:30 :: \frac{2}{15} ;; 2:15
        1:05 :: 01:05 :: 1:5 ;; 0.2
        15:16 :: 30:32 ;; \frac{15}{16} :: 16:15
        7:15 :: 07:15 :: 14:30
        7:15 \text{ a.m.} :: 7:15 :: \frac{7}{15} ;; 28:60
        2:5 :: 12:30 :: 12:30 \text{ p.m.}
        2:3:5 :: 4 : 6 : 10 :: 2:5:3 ;; \frac{2}{15}
        \text{6:20 p.m.} :: 6:20 \text{ PM} ;; 6:20pm ;; 06:20 :: 6:20 a.m. ;; 3:10 p.m.
    """,
    "choices and words": r"""
        \text{(D)} :: D ;; (d) ;; \textbf{(D) } 14 ;; D. 14 ;; Option D :: B ;; D or B ;; (D) (B) ;; BD ;; not D
        14 :: \textbf{(D)}\ 14 :: (D) 15 ;; D
        \text{west} :: West ;; \mathrm{west} :: stew ;; not west ;; west or east ;; northwest
        \text{Ann and Bo} :: Bo, Ann :: Ann
        BCA :: \text{BCA} :: ABC
    """,
}


pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("kind", CASES)
async def test_right_answers_are_accepted_and_near_misses_are_not(judger, kind):
    mistakes = []
    for line in CASES[kind].strip().splitlines():
        gold, right, wrong = line.strip().split(" :: ")
        problem = Problem("p", [], gold)
        assert judger.accepts(problem), gold
        for answers, expected in ((f"{gold} ;; {right}", True), (wrong, False)):
            for answer in answers.split(" ;; "):
                if (await judger.judge(f"\\boxed{{{answer}}}", problem)).correct != expected:
                    mistakes.append(f"{'rejected' if expected else 'accepted'} {answer} for {gold}")
    assert not mistakes, "\n".join(mistakes)
