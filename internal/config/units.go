package config

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
)

// maxSize is far past any disk, and leaves room to add sizes without overflow.
const maxSize = 1 << 60

var (
	errMemory   = errors.New("want a size such as 512m or 2g")
	errSize     = errors.New("want a size such as 4096, 200MiB or 1GB")
	errDuration = errors.New("want a time such as 90 (seconds), 500ms, 5m, 1h30m or 7d")
)

// ParseMemory reads a size as Docker spells memory: every suffix, "MB" too, is binary.
func ParseMemory(text string) (int64, error) {
	return parseBytes(units.RAMInBytes, text, errMemory)
}

// ParseSize reads a size in which "K" and "KiB" are binary and "KB" is decimal.
func ParseSize(text string) (int64, error) {
	lower := strings.ToLower(strings.TrimSpace(text))
	if strings.HasSuffix(lower, "b") && !strings.HasSuffix(lower, "ib") {
		return parseBytes(units.FromHumanSize, text, errSize)
	}
	return parseBytes(units.RAMInBytes, text, errSize)
}

func parseBytes(parse func(string) (int64, error), text string, invalid error) (int64, error) {
	text = strings.TrimSpace(text)
	// go-units takes whatever ParseFloat does, NaN and exponents too, and overflows silently.
	if !isDecimal(strings.TrimRight(text, "bBiIkKmMgGtTpP ")) {
		return 0, invalid
	}
	// "204.800" has a thousands separator, and would become 204 bytes.
	if bare := strings.TrimRight(text, "bB "); isDecimal(bare) && strings.Contains(bare, ".") {
		return 0, fmt.Errorf("a number of bytes has no fraction or separator: %w", invalid)
	}
	n, err := parse(text)
	if err != nil || n < 0 || n > maxSize {
		return 0, invalid
	}
	return n, nil
}

// ParseDuration reads Go's syntax, bare seconds, or days ("7d", "1d12h"). It takes no sign.
func ParseDuration(text string) (time.Duration, error) {
	// "1M" may mean a month, and taken as a minute it would expire workspaces early.
	if strings.Contains(text, "M") || strings.ContainsAny(text, "+-") {
		return 0, errDuration
	}
	text = strings.ToLower(strings.TrimSpace(text))
	if isDecimal(text) {
		text += "s"
	}
	var days time.Duration
	if count, rest, found := strings.Cut(text, "d"); found {
		n, err := strconv.ParseFloat(count, 64)
		if err != nil || !isDecimal(count) || n*24*float64(time.Hour) >= math.MaxInt64 {
			return 0, errDuration
		}
		days = time.Duration(n * 24 * float64(time.Hour))
		if text = rest; rest == "" {
			return days, nil
		}
	}
	d, err := time.ParseDuration(text)
	if err != nil || d > math.MaxInt64-days {
		return 0, errDuration
	}
	return days + d, nil
}

func isDecimal(text string) bool {
	return text != "" && strings.Trim(text, "0123456789.") == ""
}
