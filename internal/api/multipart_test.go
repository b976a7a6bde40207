package api

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"strings"
	"testing"
	"testing/iotest"

	"pgregory.net/rapid"
)

// parseForm gives one FIELD:FILENAME:CONTENT for each part.
func parseForm(body io.Reader) (string, error) {
	var parts []string
	err := eachPart(body, "bound", func(p *formPart) error {
		content, err := io.ReadAll(p)
		parts = append(parts, p.field+":"+p.filename+":"+string(content))
		return err
	})
	return fmt.Sprintf("%q", parts), err
}

func TestFormsReadBackAsTheyWereWritten(t *testing.T) {
	piece := rapid.SampledFrom([]string{"\r", "\n", "\r\n", "-", "--", "\r\n--boun", "\r\n--boundary", "x\n--bound\n", "\r\n--bound-x", "x--bound--", "\xff", strings.Repeat("x", 100_000)})
	rapid.Check(t, func(t *rapid.T) {
		var body bytes.Buffer
		writer := multipart.NewWriter(&body)
		_ = writer.SetBoundary("bound")
		var want []string
		for _, pieces := range rapid.SliceOfN(rapid.SliceOfN(piece, 0, 6), 0, 4).Draw(t, "parts") {
			content := strings.Join(pieces, "")
			part, _ := writer.CreateFormFile("f", `a"b`)
			_, _ = io.WriteString(part, content)
			want = append(want, `f:a"b:`+content)
		}
		_ = writer.Close()

		split := rapid.IntRange(0, body.Len()).Draw(t, "split")
		head, tail := body.String()[:split], body.String()[split:]
		source := io.MultiReader(strings.NewReader(head), iotest.OneByteReader(strings.NewReader(tail[:min(50, len(tail))])), strings.NewReader(tail[min(50, len(tail)):]))
		if got, err := parseForm(source); err != nil || got != fmt.Sprintf("%q", want) {
			t.Fatalf("got %.500s, %v", got, err)
		}
		if got, err := parseForm(strings.NewReader(head)); err == nil && len(tail) > len("\r\n") {
			t.Fatalf("a cut body reads as %.500s", got)
		}
	})
}

var handWrittenForms = map[string]string{
	"preamble\r\n--bound \t\r\ncontent-disposition: form-data;\r\n name=a\r\n\r\n1\r\n--bound--\r\nepilogue":                       `["a::1"]`,
	"--bound\nContent-Disposition: form-data; name=a\n\n1\r\n--bound\nContent-Disposition: form-data; name=b\n\n\n--bound--":       `["a::1\r" "b::"]`,
	"--bound\r\nContent-Disposition: form-data; name=a; filename=\"C:\\x\\y\"\r\nContent-Transfer-Encoding: 8bit\r\n\r\n--bound--": `["a:C:\\x\\y:"]`,
	"--bound\r\nContent-Disposition: form-data; name=a\r\nContent-Transfer-Encoding: base64\r\n\r\nMQ==\r\n--bound--":              "base64",
	"--bound\r\n\r\n1\r\n--bound--":            "Content-Disposition",
	"--bound x\r\n":                            "holds the multipart boundary",
	"--other\r\n\r\n--other--":                 "closing boundary",
	"--bound\r\n" + strings.Repeat("x", 1<<15): "headers are longer",
}

func TestHandWrittenForms(t *testing.T) {
	for body, want := range handWrittenForms {
		if got, err := parseForm(strings.NewReader(body)); (err == nil && got != want) || (err != nil && !strings.Contains(err.Error(), want)) {
			t.Errorf("%.200q: got %s, %v; want %s", body, got, err, want)
		}
	}
}

// However a body arrives it reads the same, and any fault in it is the client's.
func FuzzForm(f *testing.F) {
	for body := range handWrittenForms {
		f.Add(body)
	}
	f.Fuzz(func(t *testing.T, body string) {
		whole, err := parseForm(strings.NewReader(body))
		bytewise, bytewiseErr := parseForm(iotest.OneByteReader(strings.NewReader(body)))
		if _, blamed := errors.AsType[*failure](err); (err != nil) != blamed || (bytewiseErr != nil) != blamed || (err == nil && whole != bytewise) {
			t.Fatalf("at once: %s, %v; byte by byte: %s, %v", whole, err, bytewise, bytewiseErr)
		}
	})
}
