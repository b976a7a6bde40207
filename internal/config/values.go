package config

import (
	"errors"
	"fmt"
	"math"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
	"go.yaml.in/yaml/v3"
)

// A value checks what was given for a setting and stores it. Its errors never repeat what was given.
type value struct {
	// form is what help shows in place of the value.
	form string
	// text takes a flag, a variable or a YAML scalar.
	text func(string) error
	// tree takes a YAML list or mapping. It is nil for a single value.
	tree func(*yaml.Node) error
}

type parser[T any] func(string) (T, error)

func single[T any](form string, field *T, parse parser[T]) value {
	return value{form: form, text: func(text string) error {
		v, err := parse(strings.TrimSpace(text))
		if err == nil {
			*field = v
		}
		return err
	}}
}

func anyText(text string) (string, error) { return text, nil }

func oneOf(choices ...string) parser[string] {
	return func(text string) (string, error) {
		i := slices.IndexFunc(choices, func(choice string) bool { return fold(choice) == fold(text) })
		if i < 0 {
			return "", errors.New("want one of " + strings.Join(choices, ", "))
		}
		return choices[i], nil
	}
}

func choice(field *string, choices ...string) value {
	return single(strings.Join(choices, "|"), field, oneOf(choices...))
}

const switchForm = "true|false"

func boolean(field *bool) value { return single(switchForm, field, ParseBool) }

// ParseBool reads the usual spellings of a switch, in any letter case.
func ParseBool(text string) (bool, error) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "true", "t", "yes", "y", "on", "1":
		return true, nil
	case "false", "f", "no", "n", "off", "0":
		return false, nil
	}
	return false, errors.New("want true or false")
}

func count(field *int, least int) value { return between(field, least, math.MaxInt32) }

func between(field *int, least, most int) value {
	return single("N", field, func(text string) (int, error) {
		n, err := strconv.Atoi(text)
		if err != nil || n < least || n > most {
			return 0, fmt.Errorf("want a whole number from %d to %d", least, most)
		}
		return n, nil
	})
}

func cores(field *float64) value {
	return single("N", field, func(text string) (float64, error) {
		// The kernel's smallest quota is a hundredth of the period.
		if n, err := strconv.ParseFloat(text, 64); err == nil && n >= 0.01 && n <= 8192 {
			return n, nil
		}
		return 0, errors.New("want a number of cores from 0.01 to 8192, such as 0.5 or 2")
	})
}

// minMemory is Docker's floor too. It catches "512" written for "512m".
const minMemory = 6 << 20

func memory(field *int64) value { return bytesFrom(field, ParseMemory, minMemory) }

func size(field *int64, least int64) value { return bytesFrom(field, ParseSize, least) }

func bytesFrom(field *int64, parse parser[int64], least int64) value {
	return single("SIZE", field, func(text string) (int64, error) {
		n, err := parse(text)
		if err == nil && n < least {
			err = fmt.Errorf("want at least %s (a bare number is bytes, and 0 does not mean no limit)", units.BytesSize(float64(least)))
		}
		return n, err
	})
}

// ParseTimeout is ParseDuration for a time that must be more than zero.
func ParseTimeout(text string) (time.Duration, error) {
	d, err := ParseDuration(text)
	if err == nil && d == 0 {
		err = errors.New("want a time above zero (0 does not mean no limit)")
	}
	return d, err
}

func duration(field *time.Duration) value { return single("TIME", field, ParseTimeout) }

func path(form string, field *string) value {
	return single(form, field, func(text string) (string, error) {
		if text == "" {
			return "", errors.New("want a path")
		}
		if first, _, _ := strings.Cut(text, "/"); isReference(first) {
			return "", errReference
		}
		// No shell has expanded a path that comes from a file, or from --flag=~/path.
		if rest, found := strings.CutPrefix(text, "~/"); found {
			home, err := os.UserHomeDir()
			return filepath.Join(home, rest), err
		}
		return filepath.Abs(text)
	})
}

func httpURL(text string) (string, error) {
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" {
		return "", errors.New("want a URL that starts with http:// or https://, with special characters in a password percent-encoded")
	}
	return text, nil
}

func httpURLs(text string) (string, error) {
	for part := range strings.SplitSeq(text, ",") {
		if _, err := httpURL(strings.TrimSpace(part)); err != nil {
			return "", err
		}
	}
	return text, nil
}

// credential is a key or a token, which has to fit in a header.
func credential(text string) (string, error) {
	if strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r == 0x7f }) {
		return "", errors.New("want one line with no control characters")
	}
	if isReference(text) { // it would be a key that anyone can guess
		return "", errReference
	}
	return text, nil
}

var errReference = errors.New("variables are not expanded here: write the value itself, or use this setting's own variable")

// isReference reports whether text is $NAME or ${...}.
func isReference(text string) bool {
	name, found := strings.CutPrefix(text, "$")
	return found && name != "" &&
		(strings.HasPrefix(name, "{") && strings.HasSuffix(name, "}") || strings.Trim(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789") == "")
}

func user(text string) (string, error) {
	name, group, hasGroup := strings.Cut(text, ":")
	if strings.ContainsAny(text, " \t\n") || strings.Contains(group, ":") || hasGroup && (name == "" || group == "") {
		return "", errors.New("want USER or USER:GROUP, by name or number")
	}
	return text, nil
}
