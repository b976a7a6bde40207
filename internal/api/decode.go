package api

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/http"
	"reflect"
	"strings"
	"unicode/utf8"

	"github.com/labstack/echo/v4"
)

const byteOrderMark = "\uFEFF"

const (
	multipartType = "multipart/form-data"
	// maxBoundary is far above the 70 characters of RFC 2046, which some clients exceed.
	maxBoundary = 256
	// maxValues bounds a JSON text's lists and objects together. Decoded, "{}," takes sixteen times its size.
	maxValues = 200_000
)

// mediaType gives a request's content type, which is empty if it has none, and its multipart boundary.
func mediaType(r *http.Request) (media, boundary string, err error) {
	header := r.Header.Get(echo.HeaderContentType)
	if encoding := r.Header.Get(echo.HeaderContentEncoding); encoding != "" && encoding != "identity" {
		return "", "", refuse(http.StatusUnsupportedMediaType, "send the body uncompressed, not as %.40q", encoding)
	}
	if header == "" || header == jsonType {
		return header, "", nil
	}
	media, params, err := mime.ParseMediaType(header)
	if err != nil {
		return "", "", refuse(http.StatusUnsupportedMediaType, "the Content-Type is malformed: %v", err)
	}
	if length := len(params["boundary"]); media == multipartType && (length == 0 || length > maxBoundary) {
		return "", "", badRequest("the Content-Type needs a boundary of 1 to %d characters; let the HTTP client set that header", maxBoundary)
	}
	return media, params["boundary"], nil
}

// decoder fills a request's struct from a JSON or multipart body. The struct's json tags name the fields of both.
type decoder struct {
	into any
	// strict makes an unknown field an error. Runbox's routes ignore them.
	strict bool
	files  *intake
	held   *heldBody
}

func (d decoder) decode(r *http.Request) error {
	media, boundary, err := mediaType(r)
	switch {
	case err != nil:
		return err
	case media == multipartType:
		return d.decodeForm(r, boundary)
	case media != "" && media != jsonType && !strings.HasSuffix(media, "+json"):
		return refuse(http.StatusUnsupportedMediaType, "send %s or %s, not %.100s (with curl, use --json or -F)", jsonType, multipartType, media)
	}
	body, err := io.ReadAll(d.held.reader(r.Body))
	if err != nil {
		return bodyError(err)
	}
	return d.unmarshal(body, d.into, "the body")
}

func (d decoder) unmarshal(text []byte, into any, what string) error {
	text = bytes.TrimPrefix(text, []byte(byteOrderMark))
	// encoding/json would put other characters in place of the stray bytes, without a word.
	if !utf8.Valid(text) {
		return badRequest("%s is not UTF-8; send other bytes as a multipart field or a file", what)
	}
	if err := checkValues(text, what); err != nil {
		return err
	}
	reader := json.NewDecoder(bytes.NewReader(text))
	if d.strict {
		reader.DisallowUnknownFields()
	}
	err := reader.Decode(into)
	if err == nil && len(bytes.TrimSpace(text[reader.InputOffset():])) > 0 {
		return badRequest("%s goes on after its JSON value", what)
	}
	return jsonError(err, what)
}

func checkValues(text []byte, what string) error {
	if bytes.Count(text, []byte(",")) < maxValues {
		return nil
	}
	for i, values, quoted := 0, 1, false; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case c == ',' && !quoted:
			if values++; values > maxValues {
				return refuse(http.StatusRequestEntityTooLarge, "%s has more than %d values", what, maxValues)
			}
		}
	}
	return nil
}

func jsonError(err error, what string) error {
	if _, worded := errors.AsType[*failure](err); worded || err == nil {
		return err
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		if mismatch.Field != "" {
			what = mismatch.Field[strings.LastIndexByte(mismatch.Field, '.')+1:]
		}
		return badRequest("%s: found %.60s where %s belongs", what, mismatch.Value, jsonKind(mismatch.Type))
	}
	if errors.Is(err, io.EOF) {
		return badRequest("%s is empty", what)
	}
	if field, ok := strings.CutPrefix(err.Error(), "json: unknown field "); ok {
		return badRequest("unknown field %.100s", field)
	}
	return badRequest("%s is not valid JSON: %v", what, err)
}

func jsonKind(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "a string"
	case reflect.Bool:
		return "true or false"
	case reflect.Int, reflect.Int64:
		return "a whole number"
	case reflect.Float64:
		return "a number"
	case reflect.Slice:
		return "a list"
	default:
		return "an object"
	}
}

func (d decoder) decodeForm(r *http.Request, boundary string) error {
	seen := map[string]bool{}
	return eachPart(r.Body, boundary, func(part *formPart) error {
		if part.field == "files" {
			return d.files.add(part)
		}
		field := fieldByTag(d.into, part.field)
		if field == nil {
			if d.strict {
				return badRequest("unknown field %.100q", part.field)
			}
			return nil
		}
		if seen[part.field] {
			return badRequest("the field %q is given twice", part.field)
		}
		seen[part.field] = true
		text, err := io.ReadAll(d.held.reader(part))
		if err != nil {
			return err
		}
		return d.setField(field, part.field, text)
	})
}

// formValue is a field that a form gives as plain text, although it is no string.
type formValue interface{ setText(string) error }

// setField takes a string as it is, and a number, a list or an object as JSON.
func (d decoder) setField(field any, name string, text []byte) error {
	if plain, ok := field.(*string); ok {
		*plain = string(text)
		return nil
	}
	if len(bytes.TrimSpace(text)) == 0 {
		return nil
	}
	if value, ok := field.(formValue); ok {
		return value.setText(string(text))
	}
	return d.unmarshal(text, field, name)
}

// fieldByTag gives a pointer to the field of *request that JSON calls name, or nil.
func fieldByTag(request any, name string) any {
	value := reflect.ValueOf(request).Elem()
	for _, field := range reflect.VisibleFields(value.Type()) {
		if !field.Anonymous && field.Tag.Get("json") == name {
			return value.FieldByIndex(field.Index).Addr().Interface()
		}
	}
	return nil
}
