package config

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestSizes(t *testing.T) {
	for _, tc := range []struct {
		text         string
		size, memory int64
	}{
		{"0", 0, 0}, {"204800", 204800, 204800}, {"10b", 10, 10}, {"64K", 65536, 65536}, {"64KiB", 65536, 65536},
		{"64KB", 64000, 65536}, {" 1.5 gb ", 1_500_000_000, 3 << 29}, {"512m", 512 << 20, 512 << 20},
	} {
		if got, err := ParseSize(tc.text); got != tc.size || err != nil {
			t.Errorf("ParseSize(%q) = %d, %v, want %d", tc.text, got, err, tc.size)
		}
		if got, err := ParseMemory(tc.text); got != tc.memory || err != nil {
			t.Errorf("ParseMemory(%q) = %d, %v, want %d", tc.text, got, err, tc.memory)
		}
	}
	for _, text := range []string{"", "m", "-1", "1,5g", "1e30", "NaN m", "0x10", "1x", "1.2.3", "99999999999999p", "1gg"} {
		if got, err := ParseSize(text); err == nil {
			t.Errorf("ParseSize(%q) = %d, want an error", text, got)
		}
	}
}

func TestDurations(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"90": 90 * time.Second, "0.25": 250 * time.Millisecond, "1h30m": 90 * time.Minute, " 30S ": 30 * time.Second,
		"7d": 168 * time.Hour, "1.5D": 36 * time.Hour, "1d12h": 36 * time.Hour,
	} {
		if got, err := ParseDuration(text); got != want || err != nil {
			t.Errorf("ParseDuration(%q) = %v, %v, want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"", "d", "-5", "1d-1h", "1M", "1w", "1d5", "1e3d", "infd", "106752d", "106751d24h", "99999999999"} {
		if got, err := ParseDuration(text); err == nil {
			t.Errorf("ParseDuration(%q) = %v, want an error", text, got)
		}
	}
}

func TestEverySpellingOfASizeIsExact(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.Int64Range(0, 8000).Draw(t, "n")
		power := rapid.IntRange(1, 4).Draw(t, "power")
		ending := rapid.SampledFrom([]string{"", "B", "iB"}).Draw(t, "ending")
		text := fmt.Sprintf("%d%s%c%s", n, rapid.SampledFrom([]string{"", " "}).Draw(t, "gap"), " KMGT"[power], ending)
		if rapid.Bool().Draw(t, "lower") {
			text = strings.ToLower(text)
		}
		binary := n << (10 * power)
		if got, err := ParseMemory(text); got != binary || err != nil {
			t.Fatalf("ParseMemory(%q) = %d, %v, want %d", text, got, err, binary)
		}
		want := binary
		if ending == "B" {
			want = n * int64(math.Pow10(3*power))
		}
		if got, err := ParseSize(text); got != want || err != nil {
			t.Fatalf("ParseSize(%q) = %d, %v, want %d", text, got, err, want)
		}
	})
}

func TestDaysAddToAnyDuration(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		days := rapid.IntRange(0, 10000).Draw(t, "days")
		rest := time.Duration(rapid.Int64Range(0, int64(1000*time.Hour)).Draw(t, "rest"))
		text, want := fmt.Sprintf("%dd%s", days, rest), time.Duration(days)*24*time.Hour+rest
		if got, err := ParseDuration(text); got != want || err != nil {
			t.Fatalf("ParseDuration(%q) = %v, %v, want %v", text, got, err, want)
		}
	})
}

func FuzzParseSize(f *testing.F) {
	for _, seed := range []string{"1", "1.5GiB", "200 mb", "1e9", "9999999999p"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		size, sizeErr := ParseSize(text)
		memory, memoryErr := ParseMemory(text)
		if memoryErr != nil {
			return
		}
		if sizeErr != nil || size < 0 || size > memory {
			t.Fatalf("%q is %d as memory, but %d, %v as a size", text, memory, size, sizeErr)
		}
		if again, err := ParseMemory(strconv.FormatInt(memory, 10)); again != memory || err != nil {
			t.Fatalf("%q is %d, which reads back as %d, %v", text, memory, again, err)
		}
	})
}

func FuzzParseDuration(f *testing.F) {
	for _, seed := range []string{"1", "7d", "1d2h3m", ".5", "106751d23h"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		d, err := ParseDuration(text)
		if err != nil {
			return
		}
		if again, err := ParseDuration(d.String()); d < 0 || again != d || err != nil {
			t.Fatalf("%q is %v, which reads back as %v, %v", text, d, again, err)
		}
	})
}
